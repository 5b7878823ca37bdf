"""Lists the keys that have a value in a compacted topic."""

from kafka.errors import AuthorizationError

from streamrank.kafka.client import Connection, translate_errors
from streamrank.kafka.topic_scan import scan_topic


def list_live_keys(connection: Connection, topic: str) -> set[bytes] | None:
    """Return the keys whose last record is not a tombstone, or None without the Read permission."""
    keys: set[bytes] = set()
    with translate_errors(f"list the keys of {topic}"):
        try:
            for record in scan_topic(connection, topic):
                if record.value is None:
                    keys.discard(record.key)
                elif record.key is not None:
                    keys.add(record.key)
        except AuthorizationError:
            return None
    return keys
