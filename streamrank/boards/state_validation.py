"""Validates a stored state before it reaches the kernels, which do no bounds checking.

A checksum detects corruption after writing. This detects a state that was written incorrectly.
"""

from functools import partial
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np
import orjson

from streamrank.boards.general_state import DRAW_PREFIX, SECTION_PREFIXES, read_row_section
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.common.parallel import run_in_parallel
from streamrank.state import State
from streamrank.storage.general_rows import GeneralRows
from streamrank.storage.store import SLOT_COUNT

_MAX_COUNT = 1e100
_MAX_TIE_SCORE = 600.0  # its exponential is finite
_MIN_TIME, _MAX_TIME = -1e11, 1e17  # epoch seconds; the latter is 2**63 ms, rounded up

# Array name → (dtype, axis). Arrays with the same axis have the same length.
_ARRAYS = {
    "winners": ("u4", "pair"),
    "losers": ("u4", "pair"),
    "pair_wins": ("f8", "pair"),
    "starts": ("i8", "set"),
    "members": ("u4", "member"),
    "slots": ("u1", "member"),
    "set_wins": ("f8", "member"),
    "board_landmark": ("f8", "board"),
    "board_newest": ("f8", "board"),
    "board_events": ("i8", "board"),
    "board_prior": ("f8", "board"),
    "item_ids": ("u1", "byte"),
    "item_boards": ("u4", "item"),
    "item_weights": ("f8", "item"),
    "item_comparisons": ("f8", "item"),
    "item_se": ("f8", "item"),
    "item_hidden": ("?", "item"),
    "item_marked_at": ("f8", "item"),
}


class InvalidStateError(StreamrankError):
    """A stored state is inconsistent."""


def check_state(state: State) -> None:
    """Raise InvalidStateError unless `state` can be loaded. Takes time linear in its size."""
    if "shards" in state.meta:
        raise OptionError(
            f"the stored counts are sharded across {len(state.meta['shards'])} workers: run with"
            " --ray and at least as many workers, or reset the state"
        )
    try:
        _check_layout(state)
        _check_boards(state)
        checks = [partial(_check_items, state), partial(_check_counts, state.arrays)]
        run_in_parallel(checks, len(state.arrays["winners"]) + len(state.arrays["members"]))
        _check_optional_members(state)
        _check_rankings(state)
        _check_terms(state)
    except (LookupError, TypeError, ValueError) as error:
        raise InvalidStateError(
            f"the stored counts are invalid ({type(error).__name__}: {error}): "
            "restore an earlier checkpoint, or reset the state and read the input again"
        ) from error


def _require(condition: Any, message: str) -> None:
    if not np.all(condition):
        raise ValueError(message)


def _check_range(name: str, values: Any, minimum: float, maximum: float) -> None:
    if values.size and not (minimum <= values.min() and values.max() <= maximum):
        raise ValueError(f"{name} has a value outside [{minimum:g}, {maximum:g}]")


def _check_array(state: State, name: str, dtype: str, shape: tuple[int, ...]) -> None:
    array = state.arrays[name]
    _require(array.dtype == dtype and array.shape == shape, f"{name} is not {dtype} {shape}")


def _check_layout(state: State) -> None:
    saved, options = state.arrays, state.meta["options"]
    sizes = {"board": len(options)}
    for name, (dtype, axis) in _ARRAYS.items():
        _check_array(state, name, dtype, (sizes.setdefault(axis, len(saved[name])),))
    biased_count = sum(bool(board_options["position_bias"]) for board_options in options)
    _check_array(state, "multipliers", "f8", (biased_count, SLOT_COUNT))
    _check_array(state, "event_ids", "u8", (len(saved["event_ids"]), 2))
    for name in ("multipliers", "item_weights"):
        _check_range(name, saved[name], 1e-290, 1e290)


def _check_boards(state: State) -> None:
    saved, names, options = state.arrays, state.meta["boards"], state.meta["options"]
    _require(type(names) is list and set(map(type, names)) <= {str}, "boards is not a string list")
    _require(len(set(names)) == len(names) == len(options), "boards is not one name per options")
    _check_range("board_prior", saved["board_prior"], 0, np.finfo(float).max)
    values = [board_options["half_life"] for board_options in options]
    _require(set(map(type, values)) <= {float, int, type(None)}, "half_life is not a number")
    half_lives = np.array([value or 0 for value in values], float)
    _check_range("half_life", half_lives, 0, np.finfo(float).max)
    landmarks, newest = saved["board_landmark"], saved["board_newest"]
    has_clock = newest != -np.inf
    _check_range("board_newest", newest[has_clock], _MIN_TIME, _MAX_TIME)
    has_clock &= half_lives > 0
    _require(landmarks[~has_clock] == -np.inf, "board_landmark is set without a decay clock")
    ages = newest[has_clock] - landmarks[has_clock]
    _require((ages >= 0) & (ages <= 200 * half_lives[has_clock]), "board_landmark is out of range")


def _check_optional_members(state: State) -> None:
    """Check the members that checkpoint format 1 lacks."""
    saved, histories = state.arrays, state.meta.get("rate_histories", {})
    _require(type(histories) is dict, "rate_histories is not an object")
    for history in histories.values():
        types = {type(value) for rate in history for value in rate}
        _require(types == {float}, "rate_histories has a non-float value")
        ends, half_lives = np.array(history).T
        _check_range("rate_histories (end time)", ends, _MIN_TIME, _MAX_TIME)
        _require(half_lives >= 0, "rate_histories has a negative half_life")
    pairwise_names = state.meta.get("pairwise_boards", [])
    _require(type(pairwise_names) is list, "pairwise_boards is not a list")
    _require(set(pairwise_names) <= set(state.meta["boards"]), "pairwise_boards has unknown names")
    residual_count = len(saved.get("residuals", ()))
    for name, dtype, shape in (
        ("event_payloads", "u8", (len(saved["event_ids"]),)),
        ("capped_times", "u8", (len(saved.get("capped_times", ())), 3)),
        ("residuals", "f8", (residual_count,)),
        ("board_decay_sums", "f8", (len(saved["board_events"]), 2)),
        ("board_retracted_peaks", "f8", (len(saved["board_events"]),)),
        ("item_comparison_residuals", "f8", (len(saved["item_boards"]),)),
    ):
        if name in saved:
            _check_array(state, name, dtype, shape)
            _check_range(name, saved[name], -_MAX_COUNT, _MAX_COUNT)
    if residual_count:
        _check_array(state, "residual_cells", "i8", (residual_count,))
        cells, cell_count = saved["residual_cells"], len(saved["winners"]) + len(saved["members"])
        _require(np.diff(cells, prepend=-1, append=cell_count) > 0, "residual_cells do not ascend")


def _check_rankings(state: State) -> None:
    saved = state.arrays
    if not len(offsets := saved.get("opponent_offsets", np.zeros(0, np.uint32))):
        return _require(offsets.dtype == "u4" and offsets.ndim == 1, "opponent_offsets is not u4")
    _check_array(state, "opponent_offsets", "u4", saved["members"].shape)
    starts, sizes = saved["starts"], np.diff(saved["starts"])
    is_ranked = np.repeat(offsets[starts[:-1]] > 0, sizes)
    _require(is_ranked == (offsets > 0), "opponent_offsets is partly 0 in one row")
    cells = np.flatnonzero(is_ranked)
    rows, offsets = starts.searchsorted(cells, "right") - 1, offsets[cells]
    first_opponents, ends = starts[rows] + offsets, starts[rows + 1]
    _require(
        (cells < first_opponents) & (first_opponents <= ends), "opponent_offsets is out of range"
    )
    is_tied = first_opponents > cells + 1  # with the next member
    _require(np.diff(offsets)[is_tied[:-1]] == 0, "opponent_offsets differs within a rank")
    _require(saved["set_wins"][cells[first_opponents == ends]] == 0, "a last rank has wins")


def _check_items(state: State) -> None:
    boards, options = state.arrays["item_boards"], state.meta["options"]
    names = orjson.loads(state.arrays["item_ids"].tobytes())
    _require(type(names) is list and len(names) == len(boards), "item_ids is not one id per item")
    types = set(map(type, names))
    _require(types <= {str, type(None)}, "item_ids has a non-string id")
    _check_range("item_boards", boards, 0, len(options) - 1)
    hashes = np.fromiter(map(hash, names), np.int64, len(names)) + boards
    hashes.sort()
    if (hashes[1:] == hashes[:-1]).any():  # rare, so compare the keys exactly
        keys = set(zip(names, boards.tolist(), strict=True))
        _require(len(keys) == len(names), "item_ids has a duplicate on one board")
    is_null = np.zeros(len(names), np.bool_)
    if type(None) in types:
        is_null[:] = np.fromiter(map(is_, names, repeat(None)), np.bool_, len(names))
    null_counts = np.bincount(boards[is_null], minlength=len(options))
    expected = [bool(board_options["no_choice"]) for board_options in options]
    _require(null_counts == expected, "the null entries of item_ids do not match no_choice")


def _check_counts(saved: dict[str, Any]) -> None:
    item_boards, starts, members = saved["item_boards"], saved["starts"], saved["members"]
    winners, losers, sizes = saved["winners"], saved["losers"], np.diff(starts)
    _require(winners != losers, "a pair has the same item as winner and loser")
    for name in ("pair_wins", "set_wins", "item_comparisons"):
        _check_range(name, saved[name], -_MAX_COUNT, _MAX_COUNT)
    if (item_boards != item_boards[:1]).any():
        is_same_board = item_boards[winners] == item_boards[losers]
        _require(is_same_board, "a pair's items are on different boards")
    elif len(winners):
        _require(max(winners.max(), losers.max()) < len(item_boards), "a pair has an unknown item")
    _require(starts[0] == 0 and starts[-1] == len(members), "starts does not span members")
    _check_range("diff(starts)", sizes, 2, len(members))
    _check_range("slots", saved["slots"], 0, SLOT_COUNT - 1)
    _check_row_members(item_boards, starts, members)


def _check_row_members(item_boards: Any, starts: Any, members: Any) -> None:
    sizes = np.diff(starts)
    boards = item_boards[members]
    _require(boards == np.repeat(boards[starts[:-1]], sizes), "a set has members on two boards")
    member_keys = np.repeat(np.arange(len(sizes)) << 32, sizes) | members
    member_keys.sort()
    _require(member_keys[1:] != member_keys[:-1], "a set has a duplicate member")


def _check_terms(state: State) -> None:
    """Check the sections of boards.general_state."""
    saved, options = state.arrays, state.meta["options"]
    features = [board_options.get("features", []) for board_options in options]
    _require(set(map(type, features)) <= {list}, "features is not a list")
    feature_counts = np.array(list(map(len, features)), np.int64)
    feature_count, max_float = int(feature_counts.max(initial=0)), np.finfo(float).max
    if "board_coefficients" in saved and options:
        _check_array(state, "board_coefficients", "f8", (len(options), feature_count))
        _check_range("board_coefficients", saved["board_coefficients"], -max_float, max_float)
    if "board_tie_scores" in saved:
        _check_array(state, "board_tie_scores", "f8", (len(options),))
        _check_range("board_tie_scores", saved["board_tie_scores"], -_MAX_TIE_SCORE, _MAX_TIE_SCORE)
    is_davidson = np.array([o.get("tie_model") == "davidson" for o in options], np.bool_)
    is_biased = np.array([bool(o["position_bias"]) for o in options], np.bool_)
    for prefix in SECTION_PREFIXES:
        if (rows := read_row_section(saved, prefix)) is None:
            continue
        _check_general_layout(state, prefix, rows, 0 if prefix == DRAW_PREFIX else feature_count)
        sizes, row_starts = np.diff(rows.starts), rows.member_starts[rows.starts].astype(np.int64)
        _check_row_members(saved["item_boards"], row_starts, rows.members)
        boards = saved["item_boards"][rows.members[row_starts[:-1]]]
        _require(sizes[rows.draws != 0] == 2, f"{prefix}draws is set in a row of over two sides")
        may_draw = is_davidson[boards] & (sizes == 2)
        _require(may_draw[rows.has_draw], f"{prefix}has_draw is set without a draw outcome")
        has_slots = np.repeat(is_biased[boards], sizes)
        _require(has_slots[rows.slots > 0], f"{prefix}slots is set without position_bias")
        if prefix == DRAW_PREFIX:
            _require(np.diff(row_starts) == 2, "draw_members is not two items per row")
        else:
            has_terms = np.array([not board_options["set_prior"] for board_options in options])
            _require(has_terms[boards], "a board with set_prior has general rows")


def _check_general_layout(state: State, prefix: str, rows: GeneralRows, feature_count: int) -> None:
    row_count, alternative_count = len(rows.draws), len(rows.wins)
    for name, dtype, shape in (
        ("starts", "u4", (row_count + 1,)),
        ("has_draw", "?", (row_count,)),
        ("draws", "f8", (row_count,)),
        ("member_starts", "u4", (alternative_count + 1,)),
        ("slots", "u1", (alternative_count,)),
        ("features", "f8", (alternative_count, feature_count)),
        ("wins", "f8", (alternative_count,)),
        ("members", "u4", (len(rows.members),)),
    ):
        _check_array(state, prefix + name, dtype, shape)
    for name, starts, total, min_size in (
        ("starts", rows.starts, alternative_count, 2),
        ("member_starts", rows.member_starts, len(rows.members), 1),
    ):
        _require(starts[0] == 0 and starts[-1] == total, f"{prefix}{name} does not span its array")
        _check_range(f"diff({prefix}{name})", np.diff(starts.astype(np.int64)), min_size, total)
    _check_range(f"{prefix}slots", rows.slots, 0, SLOT_COUNT - 1)
    _check_range(f"{prefix}features", rows.features, -np.finfo(float).max, np.finfo(float).max)
    for name in ("wins", "draws"):
        _check_range(prefix + name, getattr(rows, name), -_MAX_COUNT, _MAX_COUNT)
