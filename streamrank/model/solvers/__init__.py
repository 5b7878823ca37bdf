"""Iterative solvers for the stationary distribution of the chain."""
