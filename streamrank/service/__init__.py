"""The long-running service: its configuration, wiring, loop and signals."""
