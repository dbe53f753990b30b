"""Gromov-Wasserstein in all its forms: one outer loop over the linear solvers."""
