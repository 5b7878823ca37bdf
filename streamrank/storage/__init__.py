"""Counts and indexes of all boards, as arrays and kernels."""
