"""Upper estimates of the bytes that an operation on the store allocates and writes.

They read only totals and event headers, so they are cheap enough to call before every batch.
"""

import numpy as np

from streamrank.boards.general_choices import CHUNK_MEMBERS
from streamrank.boards.pairwise import CHUNK_PAIRS, MAX_RIVALS
from streamrank.boards.registry import BoardRegistry
from streamrank.common.array_types import RecordArray
from streamrank.events import EventBatch
from streamrank.events.grammar import ORDER
from streamrank.storage import arenas
from streamrank.storage.edge_index import estimate_index_growth
from streamrank.storage.general_rows import RowSizes, get_row_sizes
from streamrank.storage.general_table import GeneralTable
from streamrank.storage.hashing import Words, count_table_rows
from streamrank.storage.rows import SparseRows
from streamrank.storage.store import MEMBER, RANKING_FLOW, SET, CountStore

_ITEM_ARRAY_BYTES = 133  # one item's cells in all the per-item arrays
_ITEM_NAME_BYTES = 100  # a str object and its list entries, without the text
_BOARD_BYTES = 1000
_BATCH_EVENT_BYTES = 64  # temporary arrays, per event and per participant
_CHOICE_BYTES = 37  # for each cell of the buffer that choices are written to
_BUFFER_PAIR_BYTES = 90  # for each pair of the buffers that a conversion writes to
_STORED_ENTRY_BYTES = 60  # an edge or a set member; a set of two takes about three times this
_MIN_ESTIMATED_MEMBERS = 10_000  # converting a smaller board takes a few megabytes at most
_ID_BYTES = 200  # a claim, its deduplicator entries, and their undo log
_MAX_EVENTS_WITHOUT_SORT = 50_000  # only one huge record gives a batch more events than this
_ROW_OVERHEAD = 4  # a row that doubles leaves its earlier copies in the arena


def estimate_apply_bytes(registry: BoardRegistry, events: EventBatch) -> int:
    """Estimate the bytes for applying `events`, assuming that every item, pair and set is new."""
    store, has_only_plain_pairs = registry.store, registry.has_only_plain_pairs
    arrays, headers = store.arrays, events.event_headers
    sizes, max_members = headers["size"], headers["max_members"]
    participant_count = int(sizes.sum())
    board_count, item_count = _count_possible_names(events, participant_count)
    is_set = sizes > (2 if has_only_plain_pairs else 0)
    is_set &= ~headers["has_teams"]
    if registry.requires_sets:
        max_members = max_members + headers["implied_pairs"] * headers["is_long_ranking"]
    set_count, member_count = int(sizes[is_set].sum()), int(max_members[is_set].sum())
    edge_count = min(participant_count, item_count**2)
    total = _BATCH_EVENT_BYTES * (len(events) + participant_count)
    total += _estimate_general_bytes(registry, events)
    total += _estimate_conversion_bytes(registry, member_count)
    if store.boards["is_pairwise"].any():
        pair_count = _count_converted_pairs(events)
        edge_count = min(max(participant_count, pair_count), item_count**2)
        # A finishing order has no no-choice item, so only slots turn its pairs into sets.
        may_add_sets = (headers["shape"] != ORDER).any() or store.boards["multipliers"].any()
        if may_add_sets and not has_only_plain_pairs:
            set_count, member_count = max(set_count, pair_count), max(member_count, 2 * pair_count)
        buffer_pairs = MAX_RIVALS * int(sizes.max(initial=0))
        total += _BUFFER_PAIR_BYTES * max(buffer_pairs, min(CHUNK_PAIRS, MAX_RIVALS * member_count))
    buffer_size = max(int(max_members.max(initial=0)), min(4 * participant_count, 1 << 15))
    total += _CHOICE_BYTES * buffer_size
    total += _ID_BYTES * len(events) * (events.has_ids or events.raw_times is not None)
    total += _BOARD_BYTES * board_count
    if forecaster := registry.forecaster:
        counts = store.get_count("items") + item_count, store.get_count("boards") + board_count
        total += forecaster.estimate_apply_bytes(sizes, *counts)
    total += _ITEM_NAME_BYTES * item_count + len(events.tokens.text)
    for array, table, name, added, row_bytes in (
        (arrays.items, store.item_table, "items", item_count, _ITEM_ARRAY_BYTES),
        (arrays.sets, arrays.set_table, "sets", set_count, SET.itemsize),
    ):
        total += _estimate_array_growth(array, store.get_count(name), added, row_bytes)
        total += _estimate_table_growth(table, store.get_count(name) + added)
    if len(arrays.ranking_flows) or headers["is_long_ranking"].any():
        missing_count = store.get_count("items") + item_count - len(arrays.ranking_flows)
        if missing_count > 0:
            total += RANKING_FLOW.itemsize * 2 * (len(arrays.items) + item_count)
    members, edges = store.get_count("members"), store.get_count("edges")
    total += _estimate_array_growth(arrays.members, members, member_count, MEMBER.itemsize)
    total += estimate_index_growth(store.edge_index, edges, edge_count)
    for rows, stored, added in (
        (arrays.won, edges, edge_count),
        (arrays.lost, edges, edge_count),
        (arrays.memberships, members, member_count),
    ):
        total += _estimate_arena_growth(rows, stored, added, store.get_count("items") + item_count)
    return total


def estimate_state_bytes(store: CountStore, dedupe_entry_count: int) -> int:
    """Estimate the bytes of a state and its temporary arrays, assuming item ids of 40 bytes."""
    return (
        24 * store.get_count("edges")
        + 33 * store.get_count("members")
        + sum(_estimate_section_bytes(table) for table in (store.general, store.pair_draws))
        + 200 * store.get_count("items")
        + _BOARD_BYTES * store.get_count("boards")
        + 48 * dedupe_entry_count
    )


def _count_row_bytes(sizes: RowSizes, feature_count: int) -> int:
    """Return the bytes of general rows, including each row's link to the previous one."""
    row_count, alternative_count, member_count = sizes
    return 17 * row_count + (13 + 8 * feature_count) * alternative_count + 4 * member_count


def _estimate_section_bytes(table: GeneralTable) -> int:
    """Estimate a copy of the rows, and the temporary arrays that select and renumber them."""
    row_count, alternative_count, member_count = sizes = table.sizes
    temporary_bytes = 12 * row_count + alternative_count + 12 * member_count
    return _count_row_bytes(sizes, table.feature_count) + temporary_bytes


def _estimate_general_bytes(registry: BoardRegistry, events: EventBatch) -> int:
    """Estimate the bytes of the feature values, general rows and draw counts of `events`."""
    store, headers, feature_count = registry.store, events.event_headers, registry.feature_count
    total = 8 * feature_count * len(events.participants)
    is_two_sided, is_general = (
        headers["side_count"] == 2,
        headers["has_teams"] | bool(feature_count),
    )
    # Only a draw of two sides implies more than one pair without a no-choice item.
    if draw_count := int(np.count_nonzero(is_two_sided & (headers["implied_pairs"] > 1))):
        sizes = draw_count, 2 * draw_count, 2 * draw_count
        total += _estimate_row_growth(store.pair_draws, sizes, 2, 0)
    if registry.has_davidson:
        is_general |= is_two_sided
    if not len(headers := headers[is_general & (headers["size"] > 0)]):
        return total
    side_counts, member_counts = headers["side_count"].astype(int), headers["size"].astype(int)
    has_no_choice = headers["shape"] != ORDER
    # An event is one row if it has at most two outcomes, or one winner and no further rank.
    is_one_row = side_counts + has_no_choice <= 2
    is_one_row |= (headers["rank_count"] <= 1) & (headers["implied_pairs"] <= side_counts)
    row_counts = np.where(is_one_row, 1, 3 * side_counts // 2)
    alternative_counts = np.where(
        is_one_row, side_counts, headers["implied_pairs"] + 2 * side_counts
    )
    alternative_counts += has_no_choice * row_counts
    member_counts = alternative_counts + (member_counts - side_counts) * np.minimum(
        row_counts, side_counts + 1
    )
    sizes = int(row_counts.sum()), int(alternative_counts.sum()), int(member_counts.sum())
    return total + _estimate_row_growth(
        store.general, sizes, int(member_counts.max()), feature_count
    )


def _estimate_row_growth(
    table: GeneralTable, added: RowSizes, max_event_members: int, feature_count: int
) -> int:
    total, capacities = _count_row_bytes(added, feature_count), get_row_sizes(table.rows)
    is_full = any(a + b > size for a, b, size in zip(table.sizes, added, capacities, strict=True))
    if is_full or feature_count > table.feature_count:  # an array and its copy exist at once
        total = 2 * total + _count_row_bytes(table.sizes, feature_count)
    buffer_size = max(min(CHUNK_MEMBERS, 2 * added[2]), 2 * max_event_members)
    total += _count_row_bytes((2 * buffer_size, buffer_size, buffer_size), feature_count)
    return total + _estimate_table_growth(table.index.hash_table, len(table) + added[0])


def _count_converted_pairs(events: EventBatch) -> int:
    """Return an upper bound on the pairs that `events` add under the pairwise likelihood."""
    headers = events.event_headers[events.event_headers["size"] > 1]
    second_ranks = events.participants["rank"][headers["first_participant"] + 1]
    has_several_winners = (second_ranks < headers["rank_count"]) & (headers["size"] > 2)
    return int(np.where(has_several_winners, 2 * MAX_RIVALS, 1) @ headers["size"])


def _estimate_conversion_bytes(registry: BoardRegistry, added_members: int) -> int:
    """Estimate the growth of the boards that `added_members` could take past `max_set_members`.

    The old arrays are freed first. The state that is reloaded is in `estimate_state_bytes`.
    """
    store, total = registry.store, 0
    indices = registry.find_oversized_boards(store.boards["set_members"] + added_members)
    if not len(indices := indices[store.boards["set_members"][indices] > _MIN_ESTIMATED_MEMBERS]):
        return 0
    members = store.arrays.members[: store.get_count("members")]
    winners = members["item"][members["wins"] != 0]
    winner_counts = np.bincount(store.arrays.items["board"][winners], minlength=indices[-1] + 1)
    for board in (registry.boards[index] for index in indices):
        member_count, options = int(board.record["set_members"]), board.options
        alternative_count = len(board) * max(int(board.record["slots"]), 1)
        if options.no_choice:
            pair_count = min(member_count, alternative_count)
        else:
            pair_count = min(MAX_RIVALS * int(winner_counts[board.index]), alternative_count**2)
        is_set = options.no_choice or options.position_bias
        pair_bytes = _STORED_ENTRY_BYTES * (3 if is_set else 1)
        total += max(pair_count * pair_bytes - member_count * _STORED_ENTRY_BYTES, 0)
    return total


def _count_possible_names(events: EventBatch, participant_count: int) -> tuple[int, int]:
    """Return upper bounds on the numbers of distinct boards and items in `events`."""
    headers, fingerprints = events.event_headers, events.tokens.fingerprints[:, 0]
    board_tokens = headers["board"][headers["board"] >= 0]
    if len(events) <= _MAX_EVENTS_WITHOUT_SORT:
        return len(board_tokens), participant_count
    board_count = len(np.unique(fingerprints[board_tokens])) + (len(board_tokens) < len(events))
    name_count = len(np.unique(fingerprints[events.participants["token"]]))
    return board_count, min(participant_count, name_count * board_count)


def _estimate_array_growth(array: RecordArray, used: int, added: int, row_bytes: int) -> int:
    if used + added <= len(array):
        return added * row_bytes
    # The last reallocation holds the old array and the new one at once.
    return (used + 2 * added) * row_bytes


def _estimate_table_growth(table: Words, key_count: int) -> int:
    row_count = count_table_rows(table, key_count)
    if row_count == len(table):
        return 0
    # With several doublings, the last two tables are allocated at the same time.
    return table[:1].nbytes * (row_count + row_count // 2 - len(table))


def _estimate_arena_growth(rows: SparseRows, stored: int, added: int, item_count: int) -> int:
    if not added:
        return 0
    entry_bytes = arenas.get_entry_bytes(rows)
    # Each new entry may move one row of average length to the end of the arena.
    moved = _ROW_OVERHEAD * added + 2 * min(stored, added * stored // max(item_count, 1))
    moved += arenas.count_pending_entries(rows)
    if moved <= arenas.count_free_entries(rows):
        return moved * entry_bytes
    return (moved + 2 * (stored + added)) * entry_bytes + 24 * item_count
