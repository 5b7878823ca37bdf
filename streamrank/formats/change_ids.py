"""Derives an id from a Debezium change event, which is equal only for its redeliveries."""

import hashlib
from typing import Any

# A connector that sets one of these `source` fields gives each inserted row its own position.
# PostgreSQL does not: the rows of one COPY share an `lsn`, and may be equal.
ROW_NUMBER_FIELDS = ("row", "event_serial_no")

# The `source` fields that a position needs: PostgreSQL, MySQL and MariaDB, SQL Server.
_POSITIONS = (("lsn",), ("file", "pos"), ("change_lsn", "event_serial_no"))
# Not `sequence`, which holds the previous commit's LSN and so may differ after a restart.
_IDENTITY_FIELDS = (
    *("name", "db", "schema", "table", "ts_ms", "txId", "lsn"),
    *("file", "pos", "row", "commit_lsn", "change_lsn", "event_serial_no"),
)


def compute_change_id(operation: Any, before: Any, after: Any, source: Any) -> str | None:
    """Return None if a distinct change could have the same position in `source` and equal rows.

    Checkpoints store fingerprints of the result, so this function is part of their format.
    """
    if operation not in ("c", "u", "d") or not isinstance(source, dict):
        return None  # all rows of a snapshot share one position
    if not any(all(map(source.get, fields)) for fields in _POSITIONS):
        return None
    if operation == "c" and all(source.get(field) is None for field in ROW_NUMBER_FIELDS):
        return None
    rows = [row if isinstance(row, dict) else None for row in (before, after)]
    try:
        identity = ascii((operation, *map(source.get, _IDENTITY_FIELDS), *rows))
    except (RecursionError, ValueError):  # too deeply nested, or an integer with too many digits
        return None
    return hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()
