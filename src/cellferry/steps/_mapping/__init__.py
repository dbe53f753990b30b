"""Puts dissociated cells back in a tissue."""
