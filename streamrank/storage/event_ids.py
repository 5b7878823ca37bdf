"""The rules that match an event with earlier ones: redelivery, conflict and retraction.

An ID_CHECK record holds one event's inputs to these rules. The id window has two kinds of entry:

- (key, tag) → payload, for an event. Only the newest entry of an id can be live.
- (key + payload, tag + 1) → _UNMATCHED or _MATCHED, for a retraction.

Checkpoint format 1 has no payloads. Its entries are (key, tag) and (key, tag + 1), each with the
value UNKNOWN_PAYLOAD, which matches any payload.

The time window maps an event whose `ts` was capped to the time at which it was counted. It also
holds retractions that have found no entry there, since a retraction may arrive first.
"""

from typing import Any

import numpy as np
from numpy import uint64

from streamrank.common.array_types import RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, jit_no_alloc
from streamrank.storage import dedupe
from streamrank.storage.dedupe import VALUE, DedupeWindow, UndoLog, append_entry, find_entry
from streamrank.storage.hashing import Word, mix_word, remix_word

ID_CHECK = create_record_dtype(
    key="u8",  # with tag: the fingerprint of the board name, and of the event id if there is one
    tag="u8",
    payload="u8",  # the fingerprint of the event's content; never UNKNOWN_PAYLOAD
    ts="f8",  # the uncapped event time
    time="f8",  # the effective event time; `match_times` may change it
    event="u4",  # index in the batch
    has_id="?",
    needs_time="?",  # whether `match_times` applies to the event
    retract="?",
    id_status="u1",  # ACCEPTED, DUPLICATE or CONFLICT; before the check, possibly CONTINUATION
)
# CONTINUATION marks the previous check's event on another board. They conflict together.
ACCEPTED, DUPLICATE, CONFLICT, CONTINUATION = range(4)
MAX_WRITES_PER_CHECK = 2
UNKNOWN_PAYLOAD, _UNMATCHED, _MATCHED = map(uint64, range(3))
_PREFETCH_DISTANCE = 8  # records


@jit_no_alloc
def check_ids(window: DedupeWindow, checks: RecordArray, log: UndoLog) -> None:
    """Set each check's `id_status`. If `log` has capacity, roll back and return at a conflict."""
    is_list_rejected = False
    for index in range(len(checks)):
        if index + _PREFETCH_DISTANCE < len(checks):
            upcoming = checks[index + _PREFETCH_DISTANCE]
            dedupe.prefetch_bucket(window, upcoming.key)
            dedupe.prefetch_bucket(window, upcoming.key + upcoming.payload)
        if checks[index].has_id:
            if checks[index].id_status != CONTINUATION:
                is_list_rejected = _has_conflict_in_list(window, checks, index)
            status = CONFLICT if is_list_rejected else _check_id(window, checks[index], log)
            checks[index].id_status = status
            if checks[index].id_status == CONFLICT and len(log.rows):
                dedupe.roll_back(window, log)
                return


@jit_inline
def _find_retraction(window: DedupeWindow, check: Any, payload: Word) -> int:
    return find_entry(window, check.key + payload, check.tag + uint64(1), False)


@jit_inline
def _has_conflict_in_list(window: DedupeWindow, checks: RecordArray, first: int) -> bool:
    """Return whether the event of `checks[first]` has several boards and a conflict on one."""
    end = first + 1
    while end < len(checks) and checks[end].id_status == CONTINUATION:
        end += 1
    for index in range(first, end if end > first + 1 else first):
        check = checks[index]
        if _is_conflict(window, check, find_entry(window, check.key, check.tag, False)):
            return True
    return False


@jit_inline
def _is_conflict(window: DedupeWindow, check: Any, event_row: int) -> bool:
    """Return whether `event_row` is live, and has a payload other than the new one of `check`."""
    stored = window.ring[event_row, VALUE] if event_row >= 0 else UNKNOWN_PAYLOAD
    if (stored == check.payload) | (stored == UNKNOWN_PAYLOAD):
        return False
    legacy_row = _find_retraction(window, check, UNKNOWN_PAYLOAD)
    if legacy_row >= 0 and window.ring[legacy_row, VALUE] == UNKNOWN_PAYLOAD:
        return False
    is_known = _find_retraction(window, check, check.payload) >= 0
    return not is_known and _find_retraction(window, check, stored) < 0


@jit_inline
def _check_id(window: DedupeWindow, check: Any, log: UndoLog) -> int:
    key, tag, payload = check.key, check.tag, check.payload
    event_row = find_entry(window, key, tag, False)
    stored = window.ring[event_row, VALUE] if event_row >= 0 else UNKNOWN_PAYLOAD
    is_same_event = event_row >= 0 and (stored == payload) | (stored == UNKNOWN_PAYLOAD)
    if is_same_event and not check.retract:
        return DUPLICATE

    retraction_row = _find_retraction(window, check, payload)
    if retraction_row >= 0:
        if check.retract or window.ring[retraction_row, VALUE] == _MATCHED:
            return DUPLICATE
        dedupe.set_value(window, retraction_row, _MATCHED, log)
        return ACCEPTED

    legacy_row = _find_retraction(window, check, UNKNOWN_PAYLOAD)
    if legacy_row >= 0 and window.ring[legacy_row, VALUE] == UNKNOWN_PAYLOAD:
        if check.retract:
            return DUPLICATE
        dedupe.set_value(window, legacy_row, _MATCHED, log)
        append_entry(window, key + payload, tag + uint64(1), _MATCHED, log)
        return ACCEPTED

    if _is_conflict(window, check, event_row):
        return CONFLICT
    if not check.retract:
        append_entry(window, key, tag, payload, log)
    elif is_same_event:
        dedupe.set_value(window, event_row, payload, log)  # it may have been UNKNOWN_PAYLOAD
        append_entry(window, key + payload, tag + uint64(1), _MATCHED, log)
    else:
        append_entry(window, key + payload, tag + uint64(1), _UNMATCHED, log)
    return ACCEPTED


@jit_no_alloc
def match_times(window: DedupeWindow, checks: RecordArray, log: UndoLog) -> None:
    """Copy each accepted event's `time` from its matching entry, or store it if there is none."""
    for index in range(len(checks)):
        check = checks[index]
        if check.needs_time and check.id_status == ACCEPTED:
            content = check.payload + mix_word(np.float64(check.ts).view(np.uint64))
            key, tag = check.key + mix_word(content), check.tag + remix_word(content)
            row = find_entry(window, key + uint64(not check.retract), tag, True)
            if row >= 0:
                check.time = np.uint64(window.ring[row, VALUE]).view(np.float64)
            else:
                time_bits = np.float64(check.time).view(np.uint64)
                append_entry(window, key + uint64(check.retract), tag, time_bits, log)
