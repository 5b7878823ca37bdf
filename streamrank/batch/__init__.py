"""Jobs that process a whole input: fit, evaluate and diagnose."""
