"""Reproduces the paper's figures and table: `python -m benchmarks.paper`."""
