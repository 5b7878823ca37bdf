"""The variance of pairs with draws, under `tie_model="half"`.

A draw is half a win with no variance, so a pair's variance is max(0, n · p · (1 − p) − draws / 4).
One pair may be several terms: an edge in each direction, on every shard. The terms are joined by a
64-bit key, and each is multiplied by the ratio of the pair's variance to its information.
"""

import numpy as np
from numpy import uint64

from streamrank.common.array_types import Bytes, Floats, Ints
from streamrank.model.general_information import GeneralTerms
from streamrank.model.information import SparseTerms
from streamrank.storage.general_rows import GeneralRows
from streamrank.storage.hashing import Words

_MULTIPLIER = uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / the golden ratio


def compute_variances(information: Floats, draws: Floats) -> Floats:
    """Compute each pair's variance from its n · p · (1 − p) and its draw count."""
    variances = draws * -0.25
    variances += information
    return np.maximum(variances, 0.0, out=variances)


def compute_variance_ratios(information: Floats, draws: Floats) -> Floats:
    return compute_variances(information, draws) / np.where(information > 0, information, 1.0)


def get_half_draws(rows: GeneralRows) -> Floats:
    """Return each row's count of draws that are stored as half wins."""
    return np.where(rows.has_draw, 0.0, rows.draws) if rows.has_draw.any() else rows.draws


def sum_by_key(keys: Words, values: Floats) -> tuple[Words, Floats]:
    """Return the distinct `keys`, ascending, and the sum of the `values` of each."""
    distinct, indices = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(indices, values, len(distinct)).astype(float)


class DrawJoin:
    """Finds the terms of the pairs that have draws."""

    def __init__(
        self,
        terms: SparseTerms,
        general: GeneralTerms | None,
        pair_draws: GeneralRows,
        node_ids: Ints,
    ) -> None:
        """`node_ids` identifies each node on all shards. The terms must have power 0."""
        self._terms, self._general, self._pair_draws = terms, general, pair_draws
        self._ids = node_ids.astype(uint64)
        self._sets = np.flatnonzero(np.diff(terms.starts) == 2)
        self._general_keys = self._hash_rows(general.rows) if general else np.zeros(0, uint64)
        self._key_indices: Ints = np.zeros(0, np.int64)  # of each term; the key count if absent

    def list_draws(self) -> tuple[Words, Floats]:
        """Return the keys of the pairs with draws, and their draw counts."""
        rows = self._pair_draws
        cells = self._encode_cells(rows.members, rows.slots)
        keys, draws = _combine_sides(cells[::2], cells[1::2]), rows.draws
        if self._general:
            keys = np.append(keys, self._general_keys)
            draws = np.append(draws, get_half_draws(self._general.rows))
        return sum_by_key(keys[draws > 0], draws[draws > 0])

    def sum_information(self, keys: Words) -> Floats:
        """Sum n · p · (1 − p) over the terms of each of the ascending, non-empty `keys`."""
        terms, starts = self._terms, self._terms.starts[self._sets]
        sides = (self._encode_cells(terms.members[i], terms.slots[i]) for i in (starts, starts + 1))
        edges = (self._encode_cells(nodes, 0) for nodes in (terms.winners, terms.losers))
        term_keys = _combine_sides(*edges), _combine_sides(*sides), self._general_keys
        self._key_indices = _find_keys(keys, np.concatenate(term_keys))
        set_values = terms.probabilities[starts] * terms.probabilities[starts + 1]
        values = [terms.pair_values, terms.set_totals[self._sets] * set_values]
        values += [self._general.values] if self._general else []
        sums = np.bincount(self._key_indices, np.concatenate(values), len(keys) + 1)
        return sums[:-1].astype(float)

    def scale_terms(
        self, terms: SparseTerms, ratios: Floats
    ) -> tuple[SparseTerms, GeneralTerms | None]:
        """Multiply `terms`, of any power, and the general terms by the `ratios` of their keys."""
        bounds = np.cumsum([len(terms.pair_values), len(self._sets)])
        edge_ratios, set_ratios, row_ratios = np.split(
            np.append(ratios, 1)[self._key_indices], bounds
        )
        set_totals, general = terms.set_totals.copy(), self._general
        set_totals[self._sets] *= set_ratios
        terms = terms._replace(pair_values=terms.pair_values * edge_ratios, set_totals=set_totals)
        return terms, general._replace(values=general.values * row_ratios) if general else None

    def _encode_cells(self, nodes: Ints, slots: Bytes | int) -> Words:
        return np.asarray(self._ids[nodes] << uint64(8) | np.asarray(slots, np.uint8), uint64)

    def _hash_rows(self, rows: GeneralRows) -> Words:
        """Hash each row, independently of the order of its alternatives and of their members."""
        members = _mix_words(self._ids[rows.members] + uint64(1))
        sides = np.asarray(np.add.reduceat(members, rows.member_starts[:-1]), uint64)
        sides = _mix_words(sides + rows.slots)
        for column in rows.features.T:
            sides = _mix_words(sides + column.view(uint64))
        return np.asarray(np.add.reduceat(sides, rows.starts[:-1]))


def _combine_sides(first: Words, second: Words) -> Words:
    return np.asarray(np.minimum(first, second) * _MULTIPLIER + np.maximum(first, second))


def _mix_words(words: Words) -> Words:
    for _ in range(2):
        words = (words ^ words >> uint64(32)) * _MULTIPLIER
    return words ^ words >> uint64(29)


def _find_keys(keys: Words, queries: Words) -> Ints:
    """Return the index in `keys` of each of `queries`, or `len(keys)` if it is absent."""
    indices = keys.searchsorted(queries)
    indices[keys[np.minimum(indices, len(keys) - 1)] != queries] = len(keys)
    return indices
