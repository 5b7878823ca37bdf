"""Conversion between the store and a State.

A state holds the inputs of the estimate (ids, signed counts, clocks and marks) and the initial
weights. It omits rows, hash tables and zero counts, so saving and loading also compacts a store.
"""

from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress, pairwise, repeat
from operator import is_not
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from streamrank.boards.admission import insert_item_keys
from streamrank.boards.board import Board
from streamrank.boards.decay import StoredClock, compute_time_limit, read_clocks, restore_clock
from streamrank.boards.general_state import (
    copy_row_sections,
    export_general_arrays,
    import_general_arrays,
)
from streamrank.boards.pairwise import convert_counts, log_conversion
from streamrank.boards.registry import BoardRegistry
from streamrank.common.array_types import Flags, Floats, Ints
from streamrank.common.errors import OptionError
from streamrank.common.parallel import run_in_parallel
from streamrank.config.model_options import ModelOptions
from streamrank.events.flattening import tokenize_strings
from streamrank.model.parameter_blocks import MAX_AUTO_PRIOR, MIN_AUTO_PRIOR
from streamrank.state import State
from streamrank.storage.bulk_load import load_pairs
from streamrank.storage.counts import (
    Counts,
    copy_comparison_residuals,
    copy_compensated_counts,
    select_counts,
)
from streamrank.storage.store import NEGLIGIBLE_COUNT, SLOT_COUNT
from streamrank.storage.updates import add_counts, load_sets

# The options that affect the stored counts. Only half_life can change between runs.
_FIXED_OPTIONS = ("no_choice", "position_bias", "set_prior")
_STORED_OPTIONS = ("half_life", *_FIXED_OPTIONS)
# Fixed options that are stored only if they differ from these defaults, as JSON values.
TERM_DEFAULTS: dict[str, Any] = {"features": [], "tie_model": "half"}
# Stored array names, in the order of the required fields of `Counts`.
_COUNT_ARRAYS = ("winners", "losers", "pair_wins", "starts", "members", "slots", "set_wins")
# Stored array name → field of the board record.
_CLOCK_ARRAYS = {
    "board_landmark": "landmark",
    "board_newest": "newest_time",
    "board_events": "events",
}


def save_state(registry: BoardRegistry) -> State:
    store, boards = registry.store, registry.boards
    arrays, records = store.arrays, store.boards
    item_count = store.get_count("items")
    nodes = np.arange(item_count, dtype=np.uint32)
    counts, residual_cells, residuals = copy_compensated_counts(
        store, np.arange(len(boards)), nodes
    )

    item_boards, marks = arrays.items["board"][:item_count], store.marks[:item_count]
    is_named = np.ones(item_count, np.bool_)
    is_named[records["no_choice_index"][records["no_choice_index"] >= 0]] = False
    half_lives = np.where(records["half_life"], records["half_life"], np.inf)
    retention_seconds = -np.log2(NEGLIGIBLE_COUNT) * half_lives
    is_recent = marks["time"] > (records["newest_time"] - retention_seconds)[item_boards]
    is_kept = ~is_named | (marks["is_recorded"] & (marks["hidden"] | is_recent))
    # On a cluster, an event and its retraction may have been counted by different workers.
    is_kept |= abs(arrays.items["comparisons"][:item_count]) > 1e-6
    if not is_kept.all():
        for column in (counts.winners, counts.losers, counts.members):
            is_kept[column] = True
    for rows in (sections := copy_row_sections(store)).values():
        is_kept[rows.members] = True
    item_indices = None if is_kept.all() else (np.cumsum(is_kept) - 1).astype(np.uint32)
    if item_indices is not None:
        counts = renumber_counts(counts, item_indices)

    options = [_export_options(board.options) for board in boards]
    multiplier_rows = records["multipliers"][records["multipliers"] > 0]
    histories = {boards[index].name: history for index, history in registry.rate_histories.items()}
    offsets = counts.opponent_offsets
    meta = {"boards": list(registry.by_name), "options": options, "rate_histories": histories}
    if pairwise_names := [boards[index].name for index in np.flatnonzero(records["is_pairwise"])]:
        meta["pairwise_boards"] = pairwise_names
    return State(
        meta,
        {
            **dict(zip(_COUNT_ARRAYS, counts[:-1], strict=True)),
            "opponent_offsets": offsets if offsets.any() else offsets[:0],
            **{name: records[field].copy() for name, field in _CLOCK_ARRAYS.items()},
            "board_prior": records["prior"].copy(),
            "board_decay_sums": np.c_[records["decay_sum"], records["squared_decay_sum"]],
            "board_retracted_peaks": records["retracted_peak"].copy(),
            "multipliers": arrays.multipliers[multiplier_rows],
            "item_ids": np.frombuffer(orjson.dumps(_list_names(boards, is_kept)), np.uint8),
            "item_boards": item_boards[is_kept],
            "item_weights": arrays.weights[:item_count][is_kept],
            "item_comparisons": arrays.items["comparisons"][:item_count][is_kept],
            "item_se": store.se[:item_count][is_kept],
            "item_hidden": marks["hidden"][is_kept],
            "item_marked_at": np.where(marks["is_recorded"], marks["time"], np.nan)[is_kept],
            "residual_cells": residual_cells,
            "residuals": residuals,
            "item_comparison_residuals": copy_comparison_residuals(store, nodes)[is_kept],
            **export_general_arrays(store, sections, item_indices),
        },
    )


def _list_names(boards: list[Board], is_kept: Flags) -> list[Any]:
    """Return the id of each item in `is_kept`, or None for a no-choice item."""
    if len(boards) == 1 and len(boards[0]) == len(is_kept) and is_kept.all():
        return boards[0].catalogue.names
    names = np.empty(len(is_kept), object)
    for board in boards:
        names[board.get_item_nodes()] = board.catalogue.names
    return list(names[is_kept].tolist())


def _export_options(options: ModelOptions) -> dict[str, Any]:
    stored = {key: getattr(options, key) for key in _STORED_OPTIONS}
    if stored["half_life"] == "auto":  # its counts do not decay
        stored["half_life"] = None
    terms = {"features": list(options.features), "tie_model": options.tie_model}
    return stored | {key: value for key, value in terms.items() if value != TERM_DEFAULTS[key]}


def load_state(
    state: State, registry: BoardRegistry, now: float | None, converted_names: Sequence[str] = ()
) -> None:
    """Load `state` into an empty `registry`. Stored times that are ahead of `now` are reset.

    The boards in `converted_names`, and those over `max_set_members`, are converted to pairs.
    """
    store, saved = registry.store, state.arrays
    for name, stored_options in zip(state.meta["boards"], state.meta["options"], strict=True):
        _check_options(name, stored_options, registry)
    registry.create_boards(state.meta["boards"])
    records = store.boards
    for name, field in _CLOCK_ARRAYS.items():
        records[field] = saved[name]
    factors = _restore_clocks(state, registry, now)[saved["item_boards"]]
    for board, prior in zip(registry.boards, saved["board_prior"].tolist(), strict=True):
        if board.options.prior == "auto" and prior:
            board.record["prior"] = min(max(prior, MIN_AUTO_PRIOR), MAX_AUTO_PRIOR)

    item_boards, item_count = saved["item_boards"], len(saved["item_boards"])
    store.totals["items"] = 0
    store.reserve_items(item_count)
    store.totals["items"] = item_count
    arrays, marks = store.arrays, store.marks[:item_count]
    arrays.items["board"][:item_count] = item_boards
    arrays.items["parent"][:item_count] = np.arange(item_count)
    arrays.items["comparisons"][:item_count] = saved["item_comparisons"] * factors
    if "item_comparison_residuals" in saved:
        large = np.flatnonzero(saved["item_comparison_residuals"])
        arrays.comparison_residuals[large] = (saved["item_comparison_residuals"] * factors)[large]
    arrays.weights[:item_count], store.se[:item_count] = saved["item_weights"], saved["item_se"]
    marks["hidden"], marks["time"] = saved["item_hidden"], saved["item_marked_at"]
    if now is not None:
        marks["time"][marks["time"] > compute_time_limit(now)] = now
    marks["is_recorded"] = ~np.isnan(saved["item_marked_at"])
    multiplier_rows = records["multipliers"][records["multipliers"] > 0]
    arrays.multipliers[multiplier_rows] = saved["multipliers"].reshape(-1, SLOT_COUNT)

    counts = Counts(*(saved[name] for name in _COUNT_ARRAYS))
    counts = counts._replace(opponent_offsets=saved.get("opponent_offsets", counts[-1]))
    for name in state.meta.get("pairwise_boards", ()):
        registry.by_name[name].record["is_pairwise"] = True
    scaled_counts, load_names = (
        _scale_counts(counts, factors),
        partial(_load_names, registry, saved),
    )
    if _start_conversions(registry, counts, converted_names):
        load_names()
        _add_converted_counts(registry, scaled_counts)
    else:
        run_in_parallel(
            [load_names, partial(load_pairs, store, scaled_counts)], len(counts.winners)
        )
        load_sets(store, scaled_counts)
    if len(saved.get("residuals", ())):
        residuals = select_counts(counts, saved["residual_cells"], saved["residuals"])
        _add_converted_counts(registry, _scale_counts(residuals, factors))
    import_general_arrays(store, saved, factors)
    if clocks := state.meta.get("cluster_clocks"):
        _create_boards_of_other_shards(clocks, registry, now)


def _load_names(registry: BoardRegistry, saved: Mapping[str, NDArray[Any]]) -> None:
    """Register the stored ids. This uses no array that `load_pairs` writes."""
    store, item_boards = registry.store, saved["item_boards"]
    names, items = orjson.loads(saved["item_ids"].tobytes()), np.arange(len(item_boards))
    if any(board.options.no_choice for board in registry.boards):
        is_named = np.fromiter(map(is_not, names, repeat(None)), np.bool_, len(names))
        store.boards["no_choice_index"][item_boards[~is_named]] = items[~is_named]
        names, items = list(compress(names, is_named.tolist())), items[is_named]
    fingerprints = tokenize_strings(names).fingerprints
    insert_item_keys(store.item_table, fingerprints, item_boards[items], items)
    registry.set_id_hashes(items, fingerprints)
    _register_items(registry.boards, names, items, item_boards[items])


def _start_conversions(registry: BoardRegistry, counts: Counts, names: Sequence[str]) -> bool:
    """Mark the boards `names` and the oversized ones as pairwise. Return whether there are any."""
    set_boards = registry.store.arrays.items["board"][counts.members[counts.starts[:-1]]]
    member_counts = np.bincount(set_boards, np.diff(counts.starts), len(registry.boards))
    oversized = [registry.boards[index] for index in registry.find_oversized_boards(member_counts)]
    boards = {*oversized, *(registry.by_name[name] for name in names)}
    for board in sorted(boards, key=lambda board: board.index):
        board.record["is_pairwise"] = True
        log_conversion(board.name, board.options.max_set_members)
    return bool(boards)


def _add_converted_counts(registry: BoardRegistry, counts: Counts) -> None:
    for chunk in convert_counts(registry.store, registry.id_hashes, counts):
        add_counts(registry.store, chunk)


def _restore_clocks(state: State, registry: BoardRegistry, now: float | None) -> Floats:
    """Return the factor that converts each board's stored counts to its new landmark."""
    clocks, saved = state.meta.get("cluster_clocks") or read_clocks(state), state.arrays
    has_counts = np.zeros(len(registry.boards), np.bool_)
    has_counts[saved["item_boards"][saved["item_comparisons"] != 0]] = True
    factors = np.empty(len(registry.boards))
    for index, board in enumerate(registry.boards):
        factors[index] = _restore_clock(registry, board, clocks[board.name], has_counts[index], now)
    if (sums := saved.get("board_decay_sums")) is not None:
        records = registry.store.boards
        records["decay_sum"], records["squared_decay_sum"] = sums.T * [factors, factors**2]
    if (peaks := saved.get("board_retracted_peaks")) is not None:
        registry.store.boards["retracted_peak"] = peaks * factors
    return factors


def _create_boards_of_other_shards(
    clocks: Mapping[str, StoredClock], registry: BoardRegistry, now: float | None
) -> None:
    """Create each board whose `half_life` has changed, since any shard may receive a retraction."""
    names = [
        name
        for name, clock in clocks.items()
        if name not in registry.by_name
        and (clock.history or clock.half_life != (registry.get_options(name).half_life or 0))
    ]
    registry.create_boards(names)
    for name in names:
        _restore_clock(registry, registry.by_name[name], clocks[name], True, now)


def _restore_clock(
    registry: BoardRegistry, board: Board, clock: StoredClock, has_counts: bool, now: float | None
) -> float:
    factor, history = restore_clock(board.record, clock, has_counts, now)
    if history:
        registry.rate_histories[board.index] = history
        board.record["rate_changed_at"] = history[-1][0]
    return factor


def renumber_counts(counts: Counts, indices: Ints) -> Counts:
    """Return `counts` with each item index i replaced by `indices[i]`."""
    winners, losers, members = (indices[a] for a in (counts.winners, counts.losers, counts.members))
    return counts._replace(winners=winners, losers=losers, members=members)


def _scale_counts(counts: Counts, item_factors: Floats) -> Counts:
    if (item_factors == 1).all():
        return counts
    return counts._replace(
        pair_wins=counts.pair_wins * item_factors[counts.winners],
        set_wins=counts.set_wins * item_factors[counts.members],
    )


def _check_options(name: str, stored_options: dict[str, Any], registry: BoardRegistry) -> None:
    options = TERM_DEFAULTS | _export_options(registry.get_options(name))
    stored_options = TERM_DEFAULTS | stored_options
    for key in (*_FIXED_OPTIONS, *TERM_DEFAULTS):
        if options[key] != stored_options[key]:
            raise OptionError(
                f"the stored counts of board {name!r} were made with {key}={stored_options[key]},"
                f" but it is now {options[key]}. Restore the old value, or reset the"
                " state and read the input again"
            )


def _register_items(boards: list[Board], names: list[str], items: Ints, item_boards: Ints) -> None:
    if (item_boards[1:] < item_boards[:-1]).any():
        order = np.argsort(item_boards, kind="stable")
        names, items = list(map(names.__getitem__, order.tolist())), items[order]
    ends = np.cumsum(np.bincount(item_boards, minlength=len(boards))).tolist()
    for board, (start, end) in zip(boards, pairwise([0, *ends]), strict=True):
        board.register_items(names[start:end], array("I", items[start:end].astype("u4").tobytes()))
