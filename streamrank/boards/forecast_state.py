"""The optional section of a State that holds the forecast model, and its initial values.

It has the journal's base state and events, from which a load replays the current state.
Items are keyed by board and id hash, so the section does not depend on the store's numbering.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamrank.boards.admission import BOARD_KEY_STEP
from streamrank.boards.base_board import SolveLimits
from streamrank.boards.board import Board
from streamrank.boards.forecast_events import (
    FORECAST_EVENT,
    FORECAST_MEMBER,
    ForecastEvents,
    take_events,
)
from streamrank.boards.forecast_journal import EPOCH_MEMBERS, ForecastJournal
from streamrank.boards.forecaster import Forecaster
from streamrank.boards.registry import BoardRegistry
from streamrank.boards.solving import BatchSolveJob
from streamrank.boards.state_validation import InvalidStateError
from streamrank.boards.term_solving import TermSolver, has_terms
from streamrank.common.array_types import Ints
from streamrank.model.forecast import state
from streamrank.model.forecast.state import LEVEL_COUNT, ForecastArrays
from streamrank.storage.hashing import Words
from streamrank.storage.store import SLOT_COUNT

_PREFIX = "forecast_"
_BOARD_ARRAYS = ("blends", "hessians", "contexts")
_SEED_LIMITS = SolveLimits(1e-3, 500)
_SEED_INFORMATION = 0.2 * state.INFORMATION_FRACTION  # of one stored comparison
Arrays = Mapping[str, NDArray[Any]]


def export_forecasts(registry: BoardRegistry) -> dict[str, NDArray[Any]]:
    """Return the section's arrays, or none if no board has `half_life = "auto"`."""
    if (forecaster := registry.forecaster) is None:
        return {}
    forecaster.apply_deferred_events()
    forecaster.journal.replay_if_stale()
    arrays = forecaster.journal.base
    if not len(boards := np.flatnonzero(arrays.settings["term_count"])):
        return {}
    items, slot_rows = np.flatnonzero(arrays.items[:, state.VARIANCES]), _get_slot_rows(forecaster)
    section = {
        "board_indices": boards,
        "boards": _unpack_records(arrays.boards[boards]),
        **{name: getattr(arrays, name)[boards] for name in _BOARD_ARRAYS},
        "slots": arrays.slots[: len(slot_rows)].copy(),
        "item_keys": _compute_item_keys(registry, items),
        "items": arrays.items[items],
        "clocks": _unpack_records(arrays.clocks[items]),
        **_export_journal(registry, forecaster.journal),
    }
    return {_PREFIX + name: array for name, array in section.items()}


def import_forecasts(saved: Arrays, registry: BoardRegistry, time_limit: float) -> None:
    """Load the section into the loaded `registry`. A board that it lacks starts from its counts.

    Stored times after `time_limit` are reset to it. Raises InvalidStateError.
    """
    if (forecaster := registry.forecaster) is None:
        return
    forecaster.reserve_items(registry.store.get_count("items"))
    section = {k.removeprefix(_PREFIX): v for k, v in saved.items() if k.startswith(_PREFIX)}
    base, events, counts = forecaster.journal.base, None, (0, 0)
    try:
        loaded = _load_section(section, registry, base) if section else set()
        if "events" in section:
            events, counts = _load_journal(section, registry, base)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise InvalidStateError(f"the stored forecast state is inconsistent: {error!r}") from None
    for board in registry.boards:
        if board.options.is_dynamic and board.index not in loaded:
            _seed_board(board, base)
    for records in (base.boards, base.clocks, *([] if events is None else [events.events])):
        records["time"] = records["time"].clip(max=time_limit)
    forecaster.journal.restore_events(events, counts)
    forecaster.journal.replay_if_stale()


def _export_journal(registry: BoardRegistry, journal: ForecastJournal) -> dict[str, NDArray[Any]]:
    if (source := journal.get_events()) is None:
        return {}
    events, members = source.events, source.members
    return {
        "epoch": np.array([journal.middle_count, journal.epoch_member_count]),
        "events": np.c_[events["time"], events["weight"], np.nan_to_num(events["margin"], nan=-1)],
        "event_codes": np.c_[events["board"], events["size"], events["shape"]],
        "member_keys": _compute_item_keys(registry, members["item"]),
        "member_ranks": members["rank"].copy(),
        "member_codes": np.c_[members["slot"], members["is_teammate"]],
        "member_features": source.features.copy(),
    }


def _load_journal(
    section: Arrays, registry: BoardRegistry, base: ForecastArrays
) -> tuple[ForecastEvents, tuple[int, int]]:
    """Return the events whose boards are still dynamic and whose items exist, and the epoch."""
    events = np.zeros(len(section["events"]), FORECAST_EVENT)
    members = np.zeros(len(section["member_keys"]), FORECAST_MEMBER)
    events["time"], events["weight"], events["margin"] = section["events"].T
    events["board"], events["size"], events["shape"] = section["event_codes"].T
    members["slot"], members["is_teammate"] = section["member_codes"].T
    members["rank"], sizes = section["member_ranks"], events["size"].astype(np.int64)
    events["first_member"] = starts = np.cumsum(sizes) - sizes
    middle_count, member_count = map(int, section["epoch"])
    if sizes.sum() != len(members) or (sizes < 1).any() or members["is_teammate"][starts].any():
        raise ValueError("the journal's events do not match its members")
    if (
        members["slot"] >= SLOT_COUNT
    ).any() or not middle_count >= 0 <= member_count < EPOCH_MEMBERS:
        raise ValueError("a slot or the epoch is out of range")
    features = np.zeros((len(members), registry.feature_count))
    width = min(registry.feature_count, section["member_features"].shape[1])
    features[:, :width] = section["member_features"][:, :width]
    members["item"] = items = _find_items(registry, section["member_keys"])
    is_kept = base.settings["term_count"][events["board"]] > 0
    is_kept[np.repeat(np.arange(len(events)), sizes)[items < 0]] = False
    middle_count -= int(np.count_nonzero(~is_kept[:middle_count]))
    source = take_events(ForecastEvents(events, members, features), np.flatnonzero(is_kept))
    return source, (middle_count, member_count)


def _find_items(registry: BoardRegistry, keys: Words) -> Ints:
    """Return the store index of the item with each of `keys`, or −1."""
    is_named = np.ones(registry.store.get_count("items"), np.bool_)
    no_choice_items = registry.store.boards["no_choice_index"]
    is_named[no_choice_items[no_choice_items >= 0]] = False
    if not len(items := np.flatnonzero(is_named)):
        return np.full(len(keys), -1)
    order = (known_keys := _compute_item_keys(registry, items)).argsort()
    found = order[known_keys[order].searchsorted(keys).clip(max=len(items) - 1)]
    return np.where(known_keys[found] == keys, items[found], -1)


def _load_section(section: Arrays, registry: BoardRegistry, arrays: ForecastArrays) -> set[int]:
    """Return the indices of the boards that were loaded."""
    indices = section["board_indices"]
    for name, array in section.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name} has a value that is not finite")
    if not ((indices >= 0) & (indices < len(registry.boards))).all():
        raise ValueError("board_indices is out of range")
    if (section["items"][:, state.VARIANCES : state.ACTIVITIES] <= 0).any():
        raise ValueError("a variance is not positive")
    if (section["items"][:, state.ACTIVITIES : state.OPPONENT_STRENGTH] < 0).any():
        raise ValueError("an activity is negative")
    is_dynamic = arrays.settings["term_count"][indices] > 0
    boards = indices[is_dynamic]
    arrays.boards[boards] = _pack_records(section["boards"][is_dynamic], state.FORECAST_BOARD)
    for name in _BOARD_ARRAYS:
        # The width follows the board with the most features, which may have changed.
        source, target = section[name][is_dynamic], getattr(arrays, name)
        common = tuple(map(slice, np.minimum(source.shape[1:], target.shape[1:])))
        target[(boards, *common)] = source[(slice(None), *common)]
    has_slots = np.array([registry.boards[i].options.position_bias for i in indices.tolist()])
    slot_rows = arrays.settings["slot_row"][indices[has_slots & is_dynamic]]
    arrays.slots[slot_rows] = section["slots"][is_dynamic[has_slots]]

    items = _find_items(registry, section["item_keys"])
    rows = np.flatnonzero(items >= 0)
    rows = rows[np.isin(registry.store.arrays.items["board"][items[rows]], boards)]
    arrays.items[items[rows]] = section["items"][rows]
    arrays.clocks[items[rows]] = _pack_records(section["clocks"][rows], state.ITEM_CLOCK)
    return set(boards.tolist())


def _seed_board(board: Board, arrays: ForecastArrays) -> None:
    """Start every level at the static fit of the counts that `board` had under another option."""
    if not len(board.get_counted_nodes()):
        return
    job = BatchSolveJob([board], TermSolver if has_terms(board) else None)
    job.run([board], _SEED_LIMITS, np.inf)
    board.job, store, index = None, board.store.arrays, board.index
    board.record["pending_batch"] = 1
    items, newest_time = board.get_item_nodes(), float(board.record["newest_time"])
    if newest_time == -np.inf:  # format 1 has no clock without half_life
        newest_time = time.time()
    items = items[store.items["comparisons"][items] > 0]
    counts, initial = store.items["comparisons"][items], arrays.settings["initial_variance"][index]
    variances = (1 / (1 / initial + _SEED_INFORMATION * counts)).clip(1e-12)
    arrays.items[items, :LEVEL_COUNT] = np.log(store.weights[items])[:, None]
    arrays.items[items, state.VARIANCES : state.ACTIVITIES] = variances[:, None]
    activities = np.minimum(counts[:, None], state.ACTIVITY_PACES)
    arrays.items[items, state.ACTIVITIES : state.OPPONENT_STRENGTH] = activities
    arrays.clocks["time"][items], arrays.clocks["weight"][items] = newest_time, counts
    arrays.clocks["absorbed_activity"][items] = np.log1p(activities[:, -1])
    arrays.boards["time"][index] = newest_time

    values = np.zeros(arrays.blends.shape[2])
    if board.options.no_choice:
        values[state.NO_CHOICE_TERM] = np.log(store.weights[board.record["no_choice_index"]])
    values[state.TIE_TERM] = board.tie_score or 0.0
    values[state.FEATURE_TERMS :][: len(board.coefficients)] = board.coefficients
    arrays.blends[index, state.WEIGHTS] += values
    arrays.contexts[index, :, :, state.VALUE] = values[state.CONTEXT_TERMS :, None]
    if (slot_row := arrays.settings["slot_row"][index]) >= 0:
        multipliers = store.multipliers[board.record["multipliers"]]
        arrays.slots[slot_row, :, :, state.VALUE] = np.log(multipliers)[:, None]
        arrays.boards["slot_count"][index] = board.record["slots"]


def _get_slot_rows(forecaster: Forecaster) -> Ints:
    settings = forecaster.arrays.settings
    return np.flatnonzero((settings["term_count"] > 0) & (settings["slot_row"] >= 0))


def _compute_item_keys(registry: BoardRegistry, items: Ints) -> Words:
    boards = registry.store.arrays.items["board"][items].astype(np.uint64)
    return np.asarray(registry.id_hashes[items] + boards * BOARD_KEY_STEP)


def _unpack_records(records: NDArray[Any]) -> NDArray[np.float64]:
    """Return one column per field, since a checkpoint stores plain arrays."""
    return np.stack([records[name].astype(float) for name in records.dtype.names or ()], axis=1)


def _pack_records(columns: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    records = np.zeros(len(columns), dtype)
    for name, column in zip(dtype.names or (), columns.T, strict=True):
        records[name] = column
    return records
