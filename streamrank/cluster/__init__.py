"""Boards whose counts are spread over Ray actors, which exchange only item messages."""
