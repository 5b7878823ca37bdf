"""The cross terms of the two-sided rows that several shards store, for prior="auto".

The prior's update needs each item's Σ (n · p · (1 − p))² over its two-sided rows. If a row's count
n is divided among shards as Σ c, then n² = Σ c² + Σ c · (n − c). So before a solve each shard
learns n − c for its rows. The counts pass through the coordinator in chunks, which bounds its
memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamrank.boards import Board
from streamrank.common.array_types import Floats, Ints
from streamrank.model.rates import compute_choice_probability
from streamrank.storage.counts import Counts, select_rows
from streamrank.storage.general_rows import GeneralRows, scale_general_rows, select_general_rows
from streamrank.storage.general_updates import compute_row_fingerprints
from streamrank.storage.hashing import Words
from streamrank.storage.store import SLOT_BITS

CHUNK_ROWS = 1 << 20  # of one board, over all shards
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class ExchangeRequest(NamedTuple):
    positions: Ints  # the coordinator's index of each of the shard's nodes
    chunk_count: int
    has_terms: bool  # if not, the prior's update has squares only for plain pairs


class SharedRowChunk(NamedTuple):
    keys: Words  # the same for a row on every shard
    counts: Floats  # in decayed units


class SharedRows(NamedTuple):
    """The rows that other shards also store, each with the count √(c · (n − c)), decayed."""

    counts: Counts
    rows: GeneralRows

    def sum_pair_terms(self, weights: Floats) -> Floats:
        """Compute each node's cross terms from the plain pairs."""
        winners, losers, size = self.counts.winners, self.counts.losers, len(weights)
        shares = compute_choice_probability(weights[winners], weights[winners] + weights[losers])
        terms = (self.counts.pair_wins * shares * (1 - shares)) ** 2
        sums = np.bincount(winners, terms, size) + np.bincount(losers, terms, size)
        return sums.astype(float, copy=False)


class RowExchange:
    """One shard's side of the exchange for one board."""

    def __init__(self, board: Board, nodes: Ints, request: ExchangeRequest) -> None:
        counts, rows = board.copy_effective_counts(nodes), board.get_general_rows(nodes)
        two_sided_sets = np.flatnonzero((np.diff(counts.starts) == 2) & request.has_terms)
        self._counts = counts = select_rows(counts, two_sided_sets)[0]
        self._rows = rows = select_general_rows(rows, np.flatnonzero(np.diff(rows.starts) == 2))
        self._scale, positions = board.scale, request.positions.astype(np.uint64)
        self._keys = np.append(_hash_counts(counts, positions), _hash_rows(rows, positions))
        set_totals = counts.set_wins.reshape(-1, 2).sum(axis=1)
        row_totals = rows.wins.reshape(-1, 2).sum(axis=1) + rows.draws * rows.has_draw
        self._totals = np.concatenate([counts.pair_wins, set_totals, row_totals]) * board.scale
        self._other_totals = np.zeros(len(self._totals))
        chunk_count = request.chunk_count
        chunks = (self._keys * _ODD_MULTIPLIER >> np.uint64(32)) % np.uint64(chunk_count)
        chunks = chunks.astype(np.min_scalar_type(chunk_count))
        ends = np.bincount(chunks, minlength=chunk_count).cumsum()
        self._chunks = np.split(chunks.argsort(kind="stable"), ends[:-1])

    def get_chunk(self) -> SharedRowChunk:
        """Return a chunk whose totals are not recorded yet."""
        return SharedRowChunk(self._keys[self._chunks[-1]], self._totals[self._chunks[-1]])

    def record_other_totals(self, other_totals: Floats) -> SharedRows | None:
        """Record the other shards' totals for `get_chunk()`. Return None if chunks remain."""
        self._other_totals[self._chunks.pop()] = other_totals
        return None if self._chunks else self._select_shared_rows()

    def _select_shared_rows(self) -> SharedRows:
        counts, ratios = self._counts, np.zeros(len(self._totals))
        np.divide(self._other_totals, self._totals, ratios, where=self._totals > 0)
        ends = np.cumsum([len(counts.winners), len(counts.starts) - 1])
        pair_factors, set_factors, row_factors = np.split(np.sqrt(ratios) * self._scale, ends)
        pairs, sets, rows = map(np.flatnonzero, (pair_factors, set_factors, row_factors))
        counts = counts._replace(
            winners=counts.winners[pairs],
            losers=counts.losers[pairs],
            pair_wins=counts.pair_wins[pairs] * pair_factors[pairs],
            set_wins=counts.set_wins * set_factors.repeat(2),
        )
        shared_rows = scale_general_rows(select_general_rows(self._rows, rows), row_factors[rows])
        return SharedRows(select_rows(counts, sets)[0], shared_rows)


def sum_other_totals(chunks: Sequence[SharedRowChunk]) -> list[Floats]:
    """Return, for each row of each shard's chunk, its total count on the other shards."""
    keys, counts = map(np.concatenate, zip(*chunks, strict=True))
    rows = np.unique(keys, return_inverse=True)[1]
    other_totals = np.bincount(rows, counts)[rows] - counts
    return np.split(other_totals, np.cumsum([len(chunk.keys) for chunk in chunks])[:-1])


def _hash_counts(counts: Counts, positions: Words) -> Words:
    """Return the keys of the pairs, and then those of the sets, which must have two members."""
    pair_keys = positions[counts.winners] << np.uint64(32) | positions[counts.losers]
    members = positions[counts.members] << np.uint64(SLOT_BITS) | counts.slots
    first, second = np.sort(members.reshape(-1, 2) + np.uint64(1)).T
    return np.append(pair_keys, first * _ODD_MULTIPLIER + second)


def _hash_rows(rows: GeneralRows, positions: Words) -> Words:
    fingerprints = np.empty((len(rows.draws), 2), np.uint64)
    if len(fingerprints):
        members = positions[rows.members].astype(np.uint32)
        compute_row_fingerprints(rows._replace(members=members), fingerprints)
    return fingerprints[:, 0]
