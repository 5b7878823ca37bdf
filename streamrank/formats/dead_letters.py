"""Dead letters: the unchanged invalid record, with Kafka Connect's error headers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from streamrank.formats.deserializer import MAX_INVALID_EVENTS
from streamrank.formats.messages import Headers, Message, measure_headers
from streamrank.formats.records import Records

TRUNCATED_HEADER = "streamrank.truncated"
REASON_HEADER = "streamrank.reason"
INDEX_HEADER = "streamrank.index"  # among the invalid events of one array; absent from the first
ERROR_PREFIX = "__connect.errors."
TIMESTAMP_HEADER = "streamrank.timestamp"  # the record's timestamp, in epoch milliseconds
_TOPIC_HEADER, _PARTITION_HEADER, _OFFSET_HEADER, _MESSAGE_HEADER = (
    ERROR_PREFIX + name for name in ("topic", "partition", "offset", "exception.message")
)
_MAX_ERROR_CHARACTERS = 2000
# Each invalid event of an array repeats the record's key and headers. Once its dead letters total
# this many times `max_bytes`, the rest are truncated, so that one record cannot produce gigabytes.
_RECORD_BUDGET_FACTOR = 16
_TRUNCATED_BYTES = 1024
_MAX_ERROR_HEADER_BYTES = 512  # in total, without the topic and the error message

EventFailure = tuple[bytes, str] | tuple[bytes, str, str]  # value, error message and reason


def create_dead_letters(
    records: Records, index: int, errors: Sequence[EventFailure], max_bytes: int
) -> list[Message]:
    """Return a dead letter for each of the `errors` of the record `index`."""
    original = records.get_record(records.first_index + index)
    original_value, topic = original.value or b"", records.topic.encode("utf-8", "backslashreplace")
    envelope_bytes = len(original.key or b"")
    if original.headers:
        envelope_bytes += measure_headers(original.headers)
    budget_bytes = _RECORD_BUDGET_FACTOR * max_bytes
    record_headers: Headers = (
        (_TOPIC_HEADER, topic),
        (_PARTITION_HEADER, b"%d" % records.partition),
        (_OFFSET_HEADER, b"%d" % records.offsets[index]),
    )
    timestamp_ms = original.timestamp_ms
    if timestamp_ms is None or timestamp_ms < 0:  # Kafka's marker for no timestamp
        timestamp_ms = None
    else:
        record_headers = ((TIMESTAMP_HEADER, b"%d" % timestamp_ms), *record_headers)
    if len(errors) > MAX_INVALID_EVENTS:
        errors = list(_merge_excess_errors(errors, max_bytes))
    messages: list[Message] = []
    for error in errors:
        value = error[0]
        if len(value) > len(original_value) and value.endswith(original_value):
            value = original_value  # without the frame that was copied from a header
        labels: Headers = ((REASON_HEADER, error[2].encode()),) if len(error) == 3 else ()
        if messages and value != original.value:  # a whole record must be replayed only once
            labels += ((INDEX_HEADER, b"%d" % len(messages)),)
        message_text = error[1][:_MAX_ERROR_CHARACTERS].encode("utf-8", "backslashreplace")
        error_headers = labels + record_headers + ((_MESSAGE_HEADER, message_text),)
        headers, size = original.headers + error_headers, envelope_bytes + len(value)
        message = Message("dead", original.key, original.value and value, headers, timestamp_ms)
        if budget_bytes <= 0:
            message = _truncate_message(message, error_headers, size, _TRUNCATED_BYTES)
        elif size + len(topic) + len(message_text) + _MAX_ERROR_HEADER_BYTES > max_bytes:
            capacity = max_bytes - measure_headers(error_headers)
            message = _truncate_message(message, error_headers, size, capacity)
        budget_bytes -= size
        messages.append(message)
    return messages


def _truncate_message(
    message: Message, error_headers: Headers, size: int, capacity: int
) -> Message:
    """Fit `message` to `capacity`. Neither that nor its `size` includes `error_headers`."""
    if size <= capacity:
        return message
    size_header = (TRUNCATED_HEADER, str(size).encode())
    capacity -= measure_headers((size_header,))
    envelope_bytes = message.size - len(message.value or b"") - measure_headers(error_headers)
    if envelope_bytes > capacity / 2:
        message = replace(message, key=None, headers=error_headers)
    else:
        capacity -= envelope_bytes
    truncated = message.value and message.value[:capacity]
    return replace(message, value=truncated, headers=(*message.headers, size_header))


def _merge_excess_errors(errors: Sequence[EventFailure], max_bytes: int) -> Iterator[EventFailure]:
    """Group the errors beyond MAX_INVALID_EVENTS, which only a board's validation can exceed."""
    yield from errors[:MAX_INVALID_EVENTS]
    groups: defaultdict[int, list[EventFailure]] = defaultdict(list)
    size = 0
    for error in errors[MAX_INVALID_EVENTS:]:
        size += len(error[0]) + 1
        groups[size // (max_bytes // 4)].append(error)
    for group in groups.values():
        value = b"[%b]" % b",".join(error[0] for error in group)
        message = f"{len(group):,} more invalid events of one record. The first: {group[0][1]}"
        yield (value, message, group[0][2]) if len(group[0]) == 3 else (value, message)
