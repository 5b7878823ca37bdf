"""The steps that updates of pairs and of sets share."""

from typing import Any

from streamrank.common.array_types import Floats, RecordArray
from streamrank.common.jit import jit_inline
from streamrank.storage import summation
from streamrank.storage.store import NEGLIGIBLE_COUNT
from streamrank.storage.summation import LARGE_COUNT


@jit_inline
def find_root(items: RecordArray, item: Any) -> Any:
    """Return the union-find root of the component of `item`, with path halving."""
    while items[item].parent != item:
        items[item].parent = items[items[item].parent].parent
        item = items[item].parent
    return item


@jit_inline
def merge_components(items: RecordArray, item: Any, other: Any) -> None:
    if items[item].parent != items[other].parent:
        item, other = find_root(items, item), find_root(items, other)
        items[max(item, other)].parent = min(item, other)


@jit_inline
def flag_decrease(board: Any, before: float, after: float) -> None:
    """Set the flags of `board` for a count update that violates 0 <= `before` < `after`."""
    board.stale |= after <= 0 or before < 0
    board.stale |= before >= LARGE_COUNT and after < before / 2  # loss total is imprecise
    board.has_decreased |= after < before
    if after < before:
        board.retracted_peak = max(board.retracted_peak, min(before, LARGE_COUNT))


@jit_inline
def get_rounding_scale(boards: RecordArray, item: Any) -> Any:
    """Return the largest count whose rounding error a cell of the ITEM record `item` may hold."""
    return max(item.max_count, boards[item.board].retracted_peak)


@jit_inline
def scale_count(count: float, factor: float, residuals: Floats, index: Any) -> float:
    if len(residuals):
        summation.scale_compensated(count, factor, residuals, index, LARGE_COUNT)
    return count * factor if abs(count * factor) > NEGLIGIBLE_COUNT else 0.0
