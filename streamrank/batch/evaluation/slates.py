"""A batch's slates as arrays, and the log-loss, MRR and NDCG@10 of predictions for them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamrank.batch.evaluation.results import PredictionScore
from streamrank.boards.registry import get_board_names
from streamrank.common.array_types import Flags, Floats, Ints, RecordArray
from streamrank.common.jit import jit_no_alloc
from streamrank.events import EventBatch
from streamrank.events.grammar import NO_CHOICE, SLATE

_NDCG_DEPTH = 10


class BoardMembers(NamedTuple):
    """The part of a `SlateBatch` that belongs to one board."""

    slate_indices: Ints
    member_indices: Ints
    names: list[str]  # the distinct item ids
    name_indices: Ints  # aligned with `member_indices`


@dataclass(frozen=True)
class SlateBatch:
    """Slates in CSR form. A member is one item in one slate."""

    starts: Ints  # slate s has the members from starts[s] up to starts[s + 1]
    weights: Floats  # by slate; negative for a retraction
    times: Floats  # by slate
    boards: Ints  # by slate: an index that is unique to the board
    slates: Ints  # by member: the index of its slate
    items: Ints  # by member: an index that is unique to the board and item
    slots: Ints  # by member: the display slot, from 0
    slot_keys: Ints  # by member: an index that is unique to the board and slot
    is_clicked: Flags  # by member
    by_board: dict[str, BoardMembers]

    def sum_by_slate(self, values: Floats) -> Floats:
        return np.asarray(np.add.reduceat(values, self.starts[:-1]))


class SlateEncoder:
    """Extracts slates from events, with indices that are stable across batches."""

    def __init__(self) -> None:
        self._boards: dict[Hashable, int] = {}
        self._items: dict[Hashable, int] = {}
        self._slots: dict[Hashable, int] = {}

    def encode_events(self, chunks: list[EventBatch]) -> SlateBatch | None:
        """Return the slates among the events of `chunks`, or None if there are none."""
        board_names: list[str] = []
        item_names: list[str] = []
        columns = []
        for events in chunks:
            rows = np.flatnonzero(np.isin(events.event_headers["shape"], (SLATE, NO_CHOICE)))
            headers = events.event_headers[rows]
            sizes, members = select_participants(events, rows)
            is_clicked = members["rank"] < np.repeat(headers["rank_count"], sizes)
            weights = np.where(headers["retract"], -1, 1) * events.weights[rows]
            columns.append((sizes, weights, events.times[rows], members["slot"], is_clicked))
            board_names += get_board_names(events, rows)
            item_names += events.tokens.decode_strings(members["token"])
        if not board_names:
            return None
        sizes, weights, times, slots, is_clicked = map(np.concatenate, zip(*columns, strict=True))
        slates = np.repeat(np.arange(len(sizes)), sizes)
        boards = encode_keys(self._boards, board_names)
        member_boards = boards[slates].tolist()
        items = encode_keys(self._items, zip(member_boards, item_names, strict=True))
        slot_keys = encode_keys(self._slots, zip(member_boards, slots.tolist(), strict=True))
        by_board = {}
        for name in dict.fromkeys(board_names):
            is_on_board = boards == self._boards[name]
            indices = np.flatnonzero(is_on_board[slates])
            _, first, inverse = np.unique(items[indices], return_index=True, return_inverse=True)
            names = [item_names[index] for index in indices[first].tolist()]
            by_board[name] = BoardMembers(np.flatnonzero(is_on_board), indices, names, inverse)
        member_columns = slates, items, slots.astype(np.int64), slot_keys, is_clicked
        starts = np.append(0, sizes.cumsum())
        return SlateBatch(starts, weights, times, boards, *member_columns, by_board)


def select_participants(events: EventBatch, rows: Ints) -> tuple[Ints, RecordArray]:
    """Return the sizes of the events `rows`, and their concatenated participants."""
    headers = events.event_headers[rows]
    sizes = headers["size"].astype(np.int64)
    offsets = np.repeat(headers["first_participant"] - (sizes.cumsum() - sizes), sizes)
    return sizes, events.participants[offsets + np.arange(len(offsets))]


def encode_keys(indices: dict[Hashable, int], keys: Iterable[Hashable]) -> Ints:
    return np.array([indices.setdefault(key, len(indices)) for key in keys], np.int64)


def score_slates(batch: SlateBatch, strengths: Floats, no_click: Floats) -> PredictionScore:
    """Score a prediction: each slate's `no_click` probability, and its members' `strengths`.

    Each click is one choice from its whole slate, and a slate with no click is one choice too.
    """
    probabilities = strengths * ((1 - no_click) / batch.sum_by_slate(strengths))[batch.slates]
    sums = np.zeros(len(PredictionScore._fields))
    _add_metrics(batch.starts, batch.weights, batch.is_clicked, probabilities, no_click, sums)
    return PredictionScore(*sums.tolist())


@jit_no_alloc
def _add_metrics(
    starts: Ints,
    weights: Floats,
    is_clicked: Flags,
    probabilities: Floats,
    no_click: Floats,
    sums: Floats,
) -> None:
    """Add to `sums` the fields of `PredictionScore`, averaged over all orders of tied members."""
    for slate in range(len(weights)):
        start, end, weight = starts[slate], starts[slate + 1], max(weights[slate], 0.0)
        click_count, gain, ideal_gain, max_probability = 0, 0.0, 0.0, 0.0
        best_rank, best_tie_count, best_click_count = end - start, 0, 0
        for member in range(start, end):
            probability = probabilities[member]
            max_probability = max(max_probability, probability)
            if not is_clicked[member]:
                continue
            rank = tie_count = 0
            for other in range(start, end):
                rank += probabilities[other] > probability
                tie_count += probabilities[other] == probability
            sums[0] -= weight * np.log(max(probability, 1e-300))
            sums[1] += weight * (rank == 0 and probability > no_click[slate]) / tie_count
            for tied_rank in range(rank, min(rank + tie_count, _NDCG_DEPTH)):
                gain += 1 / np.log2(tied_rank + 2) / tie_count
            ideal_gain += (click_count < _NDCG_DEPTH) / np.log2(click_count + 2)
            click_count += 1
            if rank < best_rank:
                best_rank, best_tie_count, best_click_count = rank, tie_count, 0
            best_click_count += rank == best_rank
        sums[2] += weight * max(click_count, 1)
        if not click_count:
            sums[0] -= weight * np.log(max(no_click[slate], 1e-300))
            sums[1] += weight * (no_click[slate] >= max_probability)
        elif end - start > 1:
            remaining = 1.0  # the probability that no click precedes `offset` among the tied
            for offset in range(best_tie_count - best_click_count + 1):
                first_click = remaining * best_click_count / (best_tie_count - offset)
                sums[3] += weight * first_click / (best_rank + offset + 1)
                remaining -= first_click
            sums[4] += weight * gain / ideal_gain
            sums[5] += weight
