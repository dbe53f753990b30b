"""Plots of an integration and of its couplings."""
