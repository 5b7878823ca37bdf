"""The kernel that validates event shapes and normalizes them to participants in rank order."""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline, jit_internal, jit_no_alloc
from streamrank.events.flattening import ABSENT, FALSE, LIST, NULL, TEXT, TRUE, FlatCells
from streamrank.events.rejection import MAX_EVENT_BOARDS, MAX_ID_BYTES, MAX_PAIRS, ErrorCode
from streamrank.storage.hashing import Words
from streamrank.storage.store import SLOT_COUNT

# The maximum list nesting depth of each field.
FIELDS = {
    "winner": 1,
    "loser": 0,
    "items": 1,
    "ranking": 2,
    "tie": 0,
    "item": 0,
    "hidden": 0,
    "retract": 0,
    "id": 0,
    "board": 1,
    "teams": 2,
}
WINNER, LOSER, ITEMS, RANKING, TIE, ITEM, HIDDEN, RETRACT, ID, BOARD, TEAMS = range(len(FIELDS))
VALUE_FIELDS = ("weight", "ts", "slots", "ranks", "scores", "features")  # these hold no ids

# SLATE and NO_CHOICE are the shapes whose choice set includes the no-choice item.
INVALID, ORDER, SLATE, NO_CHOICE, HIDE, SHOW = range(6)

# An event with more is stored as a ranking: a full ranking of 18, or the top 9 of a long list.
_MAX_PAIRS_PER_PARTICIPANT = 8

EVENT_HEADER = create_record_dtype(
    first_participant="u4",  # the index of the event's first participant
    size="u4",  # the number of participants
    side_count="u4",  # less than `size` if `has_teams`; the next two fields count sides
    max_members="u4",  # an upper bound on the total number of members of the event's choices
    implied_pairs="u4",  # loser→winner pairs, up to MAX_PAIRS + 1; 0 for a plain pair
    rank_count="i4",  # the number of ranks; participants with this rank were shown but not ranked
    board="i4",  # token index, of the first board of a list, or −1
    id="i4",  # token index, or −1
    error_cell="i4",  # the index of the invalid cell, or −1
    shape="u1",
    retract="?",
    is_long_ranking="?",  # stored as one ranking, and `max_members` assumes that
    has_teams="?",  # a side has several members
    is_listed="?",  # `items` or `teams` gives the display order
    is_continuation="?",  # the previous row's event, on another of its boards
    error_code="u1",
    error_field="u1",  # index in FIELDS
)
PARTICIPANT = create_record_dtype(
    token="u4",
    rank="i4",
    side="u4",  # the index of the participant's side in the event's own lists
    slot="u1",
    is_teammate="?",  # on the same side as the previous participant
)
ITEM_ENTRY = create_record_dtype(event="i4", token="u4", side="u4", is_added="?")


class ParseBuffers(NamedTuple):
    """The input, scratch and output arrays of `parse_events`."""

    cells: FlatCells
    columns: Ints  # the index of each field's first cell, or −1
    bounds: Ints
    fingerprints: Words
    item_table: RecordArray  # hash table of one event's items; other events' rows count as empty
    headers: RecordArray
    participants: RecordArray


@jit_no_alloc
def parse_events(buffers: ParseBuffers) -> int:
    """Fill `buffers.headers` and `buffers.participants`, and return the participant count."""
    participant_count = 0
    for event in range(len(buffers.headers)):
        header = buffers.headers[event]
        header.first_participant = participant_count
        if _parse_options(buffers, event) and _parse_shape(buffers, event):
            participant_count += header.size
        else:
            header.shape, header.size = INVALID, 0
    return participant_count


@jit_inline
def get_kind(buffers: ParseBuffers, event: int, field: int) -> Any:
    cells = buffers.cells
    return cells.kinds[get_cell(buffers, event, field)] if buffers.columns[field] >= 0 else ABSENT


@jit_inline
def get_cell(buffers: ParseBuffers, event: int, field: int) -> Any:
    return uint64(buffers.columns[field] + event)


@jit_inline
def reject_event(buffers: ParseBuffers, event: int, code: ErrorCode, field: int, cell: Any) -> bool:
    header = buffers.headers[event]
    header.error_code, header.error_field, header.error_cell = code.value, field, cell
    return False


@jit_inline
def validate_id(buffers: ParseBuffers, event: int, field: int, cell: Any) -> bool:
    token = uint64(buffers.cells.references[cell])
    if buffers.cells.kinds[cell] != TEXT:
        return reject_event(buffers, event, ErrorCode.NOT_ID, field, -1)
    length = buffers.bounds[token + uint64(1)] - buffers.bounds[token] - 1
    if not 0 < length <= MAX_ID_BYTES:
        code = ErrorCode.LONG_ID if length else ErrorCode.NOT_ID
        return reject_event(buffers, event, code, field, -1)
    return True


@jit_inline
def _parse_options(buffers: ParseBuffers, event: int) -> bool:
    header = buffers.headers[event]
    header.board = header.id = header.error_cell = -1
    for field in (TIE, HIDDEN, RETRACT):
        kind = get_kind(buffers, event, field)
        if kind > NULL and kind != TRUE and kind != FALSE:
            return reject_event(buffers, event, ErrorCode.NOT_BOOLEAN, field, -1)
    header.retract = get_kind(buffers, event, RETRACT) == TRUE
    for field in (ID, BOARD):
        if get_kind(buffers, event, field) > NULL:
            cell = get_cell(buffers, event, field)
            if field == BOARD and buffers.cells.sizes[cell]:
                if buffers.cells.sizes[cell] > MAX_EVENT_BOARDS:
                    return reject_event(buffers, event, ErrorCode.LONG_BOARD_LIST, field, -1)
                for element in get_elements(buffers.cells, cell):
                    if not validate_id(buffers, event, field, element):
                        return False
                cell = uint64(buffers.cells.references[cell])
            elif not validate_id(buffers, event, field, cell):
                return False
            if field == ID:
                header.id = buffers.cells.references[cell]
            else:
                header.board = buffers.cells.references[cell]
    return True


@jit_inline
def _parse_shape(buffers: ParseBuffers, event: int) -> bool:
    """Parse the event's shape. Null is treated as absent, except as the `winner` of a slate."""
    header, cells = buffers.headers[event], buffers.cells
    winner = get_kind(buffers, event, WINNER)
    has_items = get_kind(buffers, event, ITEMS) > NULL
    has_ranking = get_kind(buffers, event, RANKING) > NULL
    has_loser = get_kind(buffers, event, LOSER) > NULL
    is_tie = get_kind(buffers, event, TIE) == TRUE
    has_hidden = get_kind(buffers, event, ITEM) > NULL and get_kind(buffers, event, HIDDEN) > NULL
    shape_count = (has_loser or winner > NULL) + has_ranking + is_tie + has_hidden
    if shape_count > 1 or (has_items and (has_loser or has_hidden)):
        return reject_event(buffers, event, ErrorCode.TWO_SHAPES, 0, -1)
    if has_items and not _index_items(buffers, event):
        return False

    header.shape, header.is_listed = ORDER, has_items
    if has_loser and winner > NULL:
        for field in (WINNER, LOSER):
            if not _rank_item(buffers, event, field, get_cell(buffers, event, field), False):
                return False
            header.rank_count += 1
        header.max_members = 2
        return True
    if has_hidden:
        header.shape = HIDE if get_kind(buffers, event, HIDDEN) == TRUE else SHOW
        if header.retract:
            return reject_event(buffers, event, ErrorCode.RETRACT_HIDDEN, RETRACT, -1)
        return _rank_item(buffers, event, ITEM, get_cell(buffers, event, ITEM), False)
    if has_ranking:
        ranking = get_cell(buffers, event, RANKING)
        if cells.kinds[ranking] != LIST:
            return reject_event(buffers, event, ErrorCode.NOT_LIST, RANKING, -1)
        if cells.sizes[ranking] == 0:
            return reject_event(buffers, event, ErrorCode.EMPTY_RANK, RANKING, -1)
        for cell in get_elements(cells, ranking):
            if not _add_rank(buffers, event, RANKING, cell, has_items):
                return False
    elif has_items and is_tie:
        if cells.sizes[get_cell(buffers, event, ITEMS)]:
            _add_rank(buffers, event, ITEMS, get_cell(buffers, event, ITEMS), True)
    elif has_items and winner != ABSENT:
        winner_cell = get_cell(buffers, event, WINNER)
        no_winner = winner == NULL or (winner == LIST and cells.sizes[winner_cell] == 0)
        header.shape = NO_CHOICE if no_winner else SLATE
        if not no_winner and not _add_rank(buffers, event, WINNER, winner_cell, True):
            return False
    else:
        return reject_event(buffers, event, ErrorCode.NO_SHAPE, 0, -1)
    if has_items:
        _add_unranked(buffers, event)
    return validate_size(buffers, event)


@jit_inline
def get_elements(cells: FlatCells, cell: Any) -> range:
    return range(uint64(cells.references[cell]), uint64(cells.references[cell] + cells.sizes[cell]))


@jit_inline
def find_entry(buffers: ParseBuffers, event: int, token: Any) -> Any:
    """Return the `item_table` record of `token` in `event`, or the empty record to insert it in."""
    table, mask = buffers.item_table, uint64(len(buffers.item_table) - 1)
    key, tag = buffers.fingerprints[token, 0], buffers.fingerprints[token, 1]
    row = key & mask
    while table[row].event == event + 1:
        other = table[row].token
        if buffers.fingerprints[other, 0] == key and buffers.fingerprints[other, 1] == tag:
            break
        row = (row + uint64(1)) & mask
    return table[row]


@jit_internal
def _index_items(buffers: ParseBuffers, event: int) -> bool:
    cells, items = buffers.cells, get_cell(buffers, event, ITEMS)
    if cells.kinds[items] != LIST:
        return reject_event(buffers, event, ErrorCode.NOT_LIST, ITEMS, -1)
    for side, cell in enumerate(get_elements(cells, items)):
        if not validate_id(buffers, event, ITEMS, cell):
            return False
        entry = find_entry(buffers, event, uint64(cells.references[cell]))
        if entry.event == event + 1:
            return reject_event(buffers, event, ErrorCode.DUPLICATE_ITEM, ITEMS, cell)
        entry.event, entry.token = event + 1, cells.references[cell]
        entry.side, entry.is_added = side, False
    return True


@jit_inline
def _rank_item(buffers: ParseBuffers, event: int, field: int, cell: Any, has_items: bool) -> bool:
    """Add the item in `cell` as a participant with the event's current rank."""
    if not validate_id(buffers, event, field, cell):
        return False
    token = uint64(buffers.cells.references[cell])
    entry = find_entry(buffers, event, token)
    if entry.event != event + 1:
        if has_items:
            return reject_event(buffers, event, ErrorCode.NOT_IN_ITEMS, field, cell)
        entry.event, entry.token, entry.side = event + 1, token, buffers.headers[event].size
    elif entry.is_added:
        return reject_event(buffers, event, ErrorCode.DUPLICATE_ITEM, field, cell)
    add_participant(buffers, event, entry, False)
    return True


@jit_inline
def add_participant(buffers: ParseBuffers, event: int, entry: Any, is_teammate: bool) -> None:
    header = buffers.headers[event]
    participant = buffers.participants[header.first_participant + header.size]
    participant.token, participant.rank = entry.token, header.rank_count
    participant.side, participant.is_teammate = entry.side, is_teammate
    participant.slot = min(entry.side, SLOT_COUNT - 1) if header.is_listed else 0
    entry.is_added = True
    header.size += 1
    header.side_count += not is_teammate


@jit_internal
def _add_rank(buffers: ParseBuffers, event: int, field: int, cell: Any, has_items: bool) -> bool:
    """Assign the next rank to the item, or the list of tied items, in `cell`."""
    item_cells = range(cell, cell + uint64(1))
    if buffers.cells.kinds[cell] == LIST:
        item_cells = get_elements(buffers.cells, cell)
        if buffers.cells.sizes[cell] == 0:
            return reject_event(buffers, event, ErrorCode.EMPTY_RANK, field, -1)
    for item_cell in item_cells:
        if not _rank_item(buffers, event, field, item_cell, has_items):
            return False
    buffers.headers[event].rank_count += 1
    return True


@jit_internal
def _add_unranked(buffers: ParseBuffers, event: int) -> None:
    for cell in get_elements(buffers.cells, get_cell(buffers, event, ITEMS)):
        entry = find_entry(buffers, event, uint64(buffers.cells.references[cell]))
        if not entry.is_added:
            add_participant(buffers, event, entry, False)


@jit_internal
def validate_size(buffers: ParseBuffers, event: int) -> bool:
    header = buffers.headers[event]
    # A slate of one item is valid with the option no_choice, which is checked per board.
    if header.side_count < (2 if header.shape == ORDER else 1):
        return reject_event(buffers, event, ErrorCode.TOO_FEW, 0, -1)
    size: Any = np.int64(header.side_count)
    choice_pairs, tie_pairs = size if header.shape == NO_CHOICE else 0, 0
    rank, rank_end, offset = -1, size, size
    for index in range(np.int64(header.size) - 1, -1, -1):
        participant = buffers.participants[header.first_participant + index]
        if participant.is_teammate:
            continue
        offset -= 1
        if participant.rank != rank:
            rank, rank_end = participant.rank, offset + 1
        if rank < header.rank_count:
            choice_pairs += size - rank_end
            tie_pairs += 2 * (rank_end - offset - 1)
    header.implied_pairs = min(choice_pairs + tie_pairs, MAX_PAIRS + 1)
    header.is_long_ranking = choice_pairs > _MAX_PAIRS_PER_PARTICIPANT * size
    header.max_members = (2 * size if header.is_long_ranking else choice_pairs) + 3 * size
    return True
