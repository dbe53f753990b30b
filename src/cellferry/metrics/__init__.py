"""Scores that judge an integration."""
