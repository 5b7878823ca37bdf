"""The likelihood, its parameter blocks, the solvers and standard errors."""
