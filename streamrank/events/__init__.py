"""The event grammar: validation of events and their conversion to arrays."""

from streamrank.events.decoding import EventBatch, decode_columns, decode_events
from streamrank.events.flattening import MISSING
from streamrank.events.rejection import REASONS, Rejection

__all__ = ["MISSING", "REASONS", "EventBatch", "Rejection", "decode_columns", "decode_events"]
