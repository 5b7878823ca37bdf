"""`streamrank demo`: the service on a simulated stream."""
