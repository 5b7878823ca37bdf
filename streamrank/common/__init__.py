"""Errors, array types and kernel compilation, shared by every layer."""
