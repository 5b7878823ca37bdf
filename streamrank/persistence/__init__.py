"""Checkpoints in the state directory."""
