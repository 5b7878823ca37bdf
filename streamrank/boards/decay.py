"""A board's decay clock: its landmark, changes of `half_life`, and a clock that is in the future.

The landmark is a whole multiple of `half_life`, so moving it scales the counts by a power of two.
An event and its retraction then cancel exactly, whatever their weight and whichever shard or
landmark each was counted at.
"""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints, RecordArray
from streamrank.state import State
from streamrank.storage.general_updates import recount_general_rows
from streamrank.storage.store import MIN_ALIGNED_HALF_LIFE, CountStore
from streamrank.storage.updates import recount_board

# A board's earlier rates, oldest first: [time at which it ended, half_life or 0].
RateHistory = list[list[float]]

_MAX_CLOCK_SKEW = 60.0  # seconds by which the host that stored a state may have been ahead


class StoredClock(NamedTuple):
    newest: float
    half_life: float  # 0 for none
    history: RateHistory


def read_clocks(state: State) -> dict[str, StoredClock]:
    """Return the clock of each board in `state`."""
    meta, times = state.meta, np.asarray(state.arrays["board_newest"]).tolist()
    histories = meta.get("rate_histories", {})
    return {
        name: StoredClock(newest, float(options["half_life"] or 0), histories.get(name, []))
        for name, options, newest in zip(meta["boards"], meta["options"], times, strict=True)
    }


def compute_time_limit(now: float | None) -> float:
    """Return the latest stored time that is accepted unchanged at wall-clock time `now`."""
    return np.finfo(float).max if now is None else now + _MAX_CLOCK_SKEW


def rescale_board(store: CountStore, index: int, nodes: Ints) -> None:
    """Advance the landmark of board `index`, and recompute what is derived from its counts."""
    record, factor = store.arrays.boards[index], 1.0
    half_life, newest = float(record["half_life"]), float(record["newest_time"])
    if half_life and newest > record["landmark"]:
        landmark = _align_landmark(newest, half_life)
        exponent = max((float(record["landmark"]) - landmark) / half_life, -2000.0)
        factor = 2.0 ** (round(exponent) if half_life >= MIN_ALIGNED_HALF_LIFE else exponent)
        record["landmark"] = landmark
        record["decay_sum"] *= factor
        record["retracted_peak"] *= factor
        record["squared_decay_sum"] *= factor**2
    recount_board(store.arrays, index, nodes, factor)
    recount_general_rows(store, index, factor)


def restore_clock(
    record: Any, stored: StoredClock, has_counts: bool, now: float | None
) -> tuple[float, RateHistory]:
    """Adjust the clock that was loaded into `record` to its `half_life` and to `now`.

    Return the factor that converts the board's stored counts to the new landmark, and its history.
    On a cluster, `stored` is the latest clock of any shard.
    """
    stored_half_life, history = stored.half_life, stored.history
    half_life, landmark, newest = record[["half_life", "landmark", "newest_time"]].item()
    is_changed, is_future = half_life != stored_half_life, newest > compute_time_limit(now)
    if is_changed:
        newest = max(newest, stored.newest)
        if newest == -math.inf and has_counts:  # format 1 has no clock without half_life
            newest = time.time() if now is None else float(now)
    if newest == -math.inf or not (is_changed or is_future or _is_unaligned(landmark, half_life)):
        return 1.0, history
    factor = 2.0 ** ((landmark - newest) / stored_half_life) if stored_half_life else 1.0
    if now is not None and newest > compute_time_limit(now):
        newest = float(now)
        history = [[min(end, newest), earlier] for end, earlier in history]
    if is_changed:
        history = [*history, [newest, stored_half_life]]
    record["newest_time"], record["landmark"] = newest, -math.inf
    if half_life:
        record["landmark"] = landmark = _align_landmark(newest, half_life)
        factor *= 2.0 ** ((newest - landmark) / half_life)
    return float(factor), history


def apply_rate_history(
    histories: Mapping[int, RateHistory], records: RecordArray, boards: Ints, times: Floats
) -> tuple[Floats, Floats]:
    """Move each event that predates its board's last change of `half_life` to that change.

    Return the new times, and the factor by which each event had decayed at the earlier rates.
    """
    change_times, factors = records["rate_changed_at"][boards.clip(0)], np.ones(len(times))
    is_earlier: Flags = (boards >= 0) & (times < change_times)
    events = np.flatnonzero(is_earlier)
    events = events[np.argsort(boards[events], kind="stable")]
    indices, starts = np.unique(boards[events], return_index=True)
    for index, group in zip(indices.tolist(), np.split(events, starts[1:]), strict=False):
        factors[group] = _compute_decay(histories[index], times[group])
    return np.where(is_earlier, change_times, times), factors


def _compute_decay(history: Sequence[Sequence[float]], times: Floats) -> Floats:
    half_lives_elapsed = np.zeros(len(times))
    for end, half_life in history:
        if half_life:
            half_lives_elapsed += (end - times).clip(0) / half_life
        times = times.clip(end)
    return np.exp2(-half_lives_elapsed)


def _align_landmark(newest: float, half_life: float) -> float:
    if half_life < MIN_ALIGNED_HALF_LIFE:
        return newest
    return min(math.floor(newest / half_life) * half_life, newest)


def _is_unaligned(landmark: float, half_life: float) -> bool:
    if half_life < MIN_ALIGNED_HALF_LIFE:
        return False
    return abs(math.remainder(landmark, half_life)) > 4 * math.ulp(landmark)
