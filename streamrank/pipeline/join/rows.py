"""Converts decoded impressions and clicks to the input of the join kernel."""

from itertools import chain

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.columns import ListColumn, StringColumn
from streamrank.events.flattening import TokenBuffer, tokenize_strings
from streamrank.formats.join_rows import ClickRows, IdColumn, ImpressionRows
from streamrank.pipeline.join.matching import JoinInput
from streamrank.pipeline.join.store import JoinStore
from streamrank.pipeline.join.tables import CLICK, IMPRESSION
from streamrank.storage.hashing import Words
from streamrank.storage.store import SLOT_COUNT

NO_IMPRESSIONS = ImpressionRows(np.zeros(0, np.int64), np.zeros(0), [], [], [], [], [])
NO_CLICKS = ClickRows(np.zeros(0, np.int64), np.zeros(0), [], [], [])


def count_rows(rows: ImpressionRows | ClickRows, record_count: int) -> int:
    """Count the rows of the first `record_count` records."""
    return int(rows.record_indices.searchsorted(record_count))


def build_input(
    store: JoinStore,
    impressions: ImpressionRows,
    clicks: ClickRows,
    first_sequence: int,
    cutoffs: Floats,
    window: float,
) -> JoinInput:
    """Convert the rows of the records that `cutoffs` covers, and reserve capacity for them."""
    count, click_count = count_rows(impressions, len(cutoffs)), count_rows(clicks, len(cutoffs))
    bounds = impressions.item_bounds[: count + 1]
    store.reserve_capacity(count, int(bounds[-1]), click_count)

    new_impressions = np.zeros(count, IMPRESSION)
    new_impressions["key"] = _compute_keys(impressions.ids)[:count]
    new_impressions["user"] = _compute_keys(impressions.users)[:count]
    new_impressions["time"], new_impressions["is_open"] = impressions.times[:count], True
    boards = impressions.boards
    board_count = count if _has_ids(boards) else min(count, 1)
    new_impressions["board"] = _encode_names(store, boards, board_count)
    item_tokens = impressions.item_tokens or tokenize_strings(list(chain(*impressions.items)))

    new_clicks = np.zeros(click_count, CLICK)
    click_records = clicks.record_indices[:click_count].astype(np.int64)
    new_clicks["key"] = keys = _compute_keys(clicks.impressions)[:click_count]
    new_clicks["is_by_user"] = is_by_user = keys == 0
    if is_by_user.any():
        new_clicks["key"] = np.where(is_by_user, _compute_keys(clicks.users)[:click_count], keys)
    new_clicks["time"], new_clicks["is_open"] = clicks.times[:click_count], True
    new_clicks["record"], new_clicks["impression"] = first_sequence + click_records, -1
    new_clicks["item_index"] = _encode_names(store, clicks.items, click_count)
    return JoinInput(
        new_impressions,
        impressions.record_indices[:count].astype(np.int64),
        bounds,
        store.name_table.encode_tokens(item_tokens, int(bounds[-1])),
        _flatten_slots(impressions),
        new_clicks,
        click_records,
        cutoffs,
        window,
        entry_indices=np.empty(count, np.int64),
        click_totals=np.zeros(2, np.int64),
    )


def _has_ids(ids: IdColumn) -> bool:
    return isinstance(ids, StringColumn) or ids.count(None) < len(ids)


def _tokenize_ids(ids: IdColumn | list[str]) -> TokenBuffer:
    """Return a token for each id, which is empty for None."""
    return tokenize_strings(ids if isinstance(ids, StringColumn) else [i or "" for i in ids])


def _compute_keys(ids: IdColumn) -> Words:
    """Return a non-zero fingerprint of each id, and 0 for None."""
    if not _has_ids(ids):
        return np.zeros(len(ids), np.uint64)
    tokens = _tokenize_ids(ids)
    keys: Words = (tokens.fingerprints[:, 0] | np.uint64(1)) * (np.diff(tokens.bounds) > 1)
    return keys


def _encode_names(store: JoinStore, names: IdColumn | list[str], count: int) -> Ints:
    """Return the index of each of the first `count` names."""
    if not count:
        return np.zeros(0, np.int64)
    names = names if isinstance(names, StringColumn) else names[:count]
    return store.name_table.encode_tokens(_tokenize_ids(names), count)


def _flatten_slots(rows: ImpressionRows) -> Ints:
    if isinstance(rows.slots, ListColumn):
        numbers = np.asarray(rows.slots.elements)
    elif any(rows.slots):
        sizes = np.diff(rows.item_bounds).tolist()
        slots = (s or range(1, size + 1) for s, size in zip(rows.slots, sizes, strict=True))
        numbers = np.fromiter(chain.from_iterable(slots), np.float64)
    else:
        return np.zeros(0, np.int64)
    return numbers.clip(1, SLOT_COUNT).astype(np.int64) - 1
