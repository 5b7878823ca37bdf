"""Parsing of the field `slots`: the display slot of each entry of `items` or `teams`, from 1.

Only a board with position bias reads it, so an invalid value is flagged here and not rejected.
"""

from typing import Any

import numpy as np

from streamrank.common.array_types import Flags, RecordArray
from streamrank.common.jit import jit_no_alloc
from streamrank.events import grammar
from streamrank.events.number_lists import ABSENT_SIZE, NumberLists
from streamrank.storage.store import SLOT_COUNT


def apply_slots(buffers: grammar.ParseBuffers, column: Any) -> Flags:
    """Write the slots in `column` to the participants. Return a mask of the invalid cells."""
    slots, is_invalid = NumberLists.from_column(column), np.zeros(len(column), np.bool_)
    _assign_slots(buffers.headers, buffers.participants, slots, is_invalid)
    return is_invalid


@jit_no_alloc
def _assign_slots(
    headers: RecordArray, participants: RecordArray, slots: NumberLists, is_invalid: Flags
) -> None:
    for event in range(len(headers)):
        header, size, start = headers[event], slots.sizes[event], slots.starts[event]
        if size == ABSENT_SIZE or not grammar.INVALID < header.shape < grammar.HIDE:
            continue
        is_invalid[event] = not header.is_listed or header.side_count != size
        for index in range(start, start + size):
            number = slots.values[index]
            is_invalid[event] |= not (1 <= number < np.inf and number == np.floor(number))
        if not is_invalid[event]:
            for index in range(header.first_participant, header.first_participant + header.size):
                participant = participants[index]
                participant.slot = int(min(slots.values[start + participant.side], SLOT_COUNT)) - 1
