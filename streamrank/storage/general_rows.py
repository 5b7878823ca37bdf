"""The general kind of row: one choice set, whose alternatives have members, a slot and features.

An alternative's utility is the sum of its members' scores, plus its feature values times the
board's coefficients, plus the logarithm of its slot's multiplier. No-choice is an alternative whose
only member is the board's no-choice item. Pairs and sets (`storage.counts`) are the special cases
with one member per alternative, no features and no draw outcome.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Bytes, Flags, Floats, Ints
from streamrank.common.jit import jit_inline, jit_no_alloc

RowSizes = tuple[int, int, int]  # the numbers of rows, alternatives and members


class GeneralRows(NamedTuple):
    """Choice sets and their outcome counts, in compressed sparse row form."""

    starts: Ints  # row r has the alternatives from starts[r] up to starts[r + 1]
    # By row: whether a draw is one more outcome, whose utility is the board's tie score plus the
    # mean utility of the two alternatives (Davidson's model).
    has_draw: Flags
    # By row: the count of draws. Without `has_draw`, `wins` already includes them as half wins.
    draws: Floats
    member_starts: Ints  # alternative a has members[member_starts[a] : member_starts[a + 1]]
    slots: Bytes  # by alternative; 0 without position bias
    features: Floats  # by alternative and feature
    wins: Floats  # by alternative
    members: Ints


def allocate_general_rows(sizes: RowSizes, feature_count: int) -> GeneralRows:
    """Allocate zero-filled rows of the given `sizes`."""
    row_count, alternative_count, member_count = sizes
    return GeneralRows(
        np.zeros(row_count + 1, np.uint32),
        np.zeros(row_count, np.bool_),
        np.zeros(row_count),
        np.zeros(alternative_count + 1, np.uint32),
        np.zeros(alternative_count, np.uint8),
        np.zeros((alternative_count, feature_count)),
        np.zeros(alternative_count),
        np.zeros(member_count, np.uint32),
    )


def create_general_rows(feature_count: int = 0) -> GeneralRows:
    """Return an empty list of rows."""
    return allocate_general_rows((0, 0, 0), feature_count)


def get_row_sizes(rows: GeneralRows) -> RowSizes:
    return len(rows.draws), len(rows.wins), len(rows.members)


def slice_general_rows(rows: GeneralRows, row_count: int) -> GeneralRows:
    """Return a view of the first `row_count` rows."""
    alternative_count = int(rows.starts[row_count])
    return GeneralRows(
        rows.starts[: row_count + 1],
        rows.has_draw[:row_count],
        rows.draws[:row_count],
        rows.member_starts[: alternative_count + 1],
        rows.slots[:alternative_count],
        rows.features[:alternative_count],
        rows.wins[:alternative_count],
        rows.members[: rows.member_starts[alternative_count]],
    )


def select_general_rows(
    rows: GeneralRows, indices: Ints, feature_count: int | None = None
) -> GeneralRows:
    """Copy the rows `indices`, with their features truncated or zero-padded to `feature_count`."""
    width = rows.features.shape[1] if feature_count is None else feature_count
    if not len(indices):
        return create_general_rows(width)
    indices = indices.astype(np.int64, copy=False)
    selected = allocate_general_rows(_count_sizes(rows, indices), width)
    _copy_rows(rows, indices, selected)
    return selected


def concatenate_general_rows(parts: Sequence[GeneralRows]) -> GeneralRows:
    """Concatenate one or more `parts` that have the same number of features."""
    columns = {}
    for name, arrays in zip(GeneralRows._fields, zip(*parts, strict=True), strict=True):
        if name.endswith("starts"):
            sizes = np.concatenate([np.zeros(1, np.uint32), *map(np.diff, arrays)])
            columns[name] = sizes.cumsum(dtype=np.uint32)
        else:
            columns[name] = np.concatenate(arrays)
    return GeneralRows(**columns)


def get_first_members(rows: GeneralRows) -> Ints:
    """Return the first member of each row, which identifies the row's board."""
    return rows.members[rows.member_starts[rows.starts[:-1]]]


def scale_general_rows(rows: GeneralRows, row_factors: Floats) -> GeneralRows:
    """Return `rows` with the counts of each row multiplied by its element of `row_factors`."""
    wins = rows.wins * np.repeat(row_factors, np.diff(rows.starts))
    return rows._replace(wins=wins, draws=rows.draws * row_factors)


def find_counted_rows(rows: GeneralRows) -> Ints:
    """Return the indices of the rows that have a non-zero count."""
    if not len(rows.draws):
        return np.zeros(0, np.int64)
    has_wins = np.logical_or.reduceat(rows.wins != 0, rows.starts[:-1])
    return np.flatnonzero(has_wins | (rows.draws != 0))


@jit_inline
def get_alternative_range(rows: GeneralRows, row: Any) -> range:
    """Return the indices of the alternatives of `row`."""
    return range(np.uint64(rows.starts[row]), np.uint64(rows.starts[row + 1]))


@jit_inline
def get_side_range(rows: GeneralRows, alternative: Any) -> range:
    """Return the indices in `rows.members` of the members of `alternative`."""
    starts = rows.member_starts
    return range(np.uint64(starts[alternative]), np.uint64(starts[alternative + np.uint64(1)]))


@jit_inline
def get_row_member_range(rows: GeneralRows, row: Any) -> range:
    """Return the indices in `rows.members` of the members of all alternatives of `row`."""
    start, end = rows.member_starts[rows.starts[row]], rows.member_starts[rows.starts[row + 1]]
    return range(np.uint64(start), np.uint64(end))


@jit_inline
def append_row_structure(source: GeneralRows, row: Any, target: GeneralRows, index: Any) -> None:
    """Copy `row`, without its counts, to row `index` of `target`, which follows its last row."""
    alternative, one = np.uint64(target.starts[index]), np.uint64(1)
    member = np.uint64(target.member_starts[alternative])
    feature_count = min(source.features.shape[1], target.features.shape[1])
    for source_alternative in get_alternative_range(source, row):
        for source_member in get_side_range(source, source_alternative):
            target.members[member] = source.members[source_member]
            member += one
        for feature in range(feature_count):
            target.features[alternative, feature] = source.features[source_alternative, feature]
        target.slots[alternative] = source.slots[source_alternative]
        alternative += one
        target.member_starts[alternative] = member
    target.starts[index + 1], target.has_draw[index] = alternative, source.has_draw[row]


@jit_no_alloc
def _count_sizes(rows: GeneralRows, indices: Ints) -> RowSizes:
    alternative_count = member_count = 0
    for row in indices:
        start, end = rows.starts[row], rows.starts[row + 1]
        alternative_count += np.int64(end - start)  # type: ignore[assignment]
        member_count += np.int64(rows.member_starts[end] - rows.member_starts[start])  # type: ignore[assignment]
    return len(indices), alternative_count, member_count


@jit_no_alloc
def _copy_rows(source: GeneralRows, indices: Ints, target: GeneralRows) -> None:
    for index in range(len(indices)):
        row = indices[index]
        append_row_structure(source, row, target, index)
        target.draws[index] = source.draws[row]
        for offset in range(source.starts[row + 1] - source.starts[row]):
            target.wins[target.starts[index] + offset] = source.wins[source.starts[row] + offset]
