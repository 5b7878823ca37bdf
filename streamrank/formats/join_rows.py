"""Validated impressions and clicks, as columns in record order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamrank.common.array_types import Floats, Ints
from streamrank.common.columns import ListColumn, StringColumn
from streamrank.events.flattening import TokenBuffer

IdColumn = list[str | None] | StringColumn


@dataclass(frozen=True)
class _JoinRows:
    record_indices: Ints
    times: Floats  # epoch seconds: min(`ts`, the record's maximum time)

    def __len__(self) -> int:
        return len(self.record_indices)


@dataclass(frozen=True)
class ImpressionRows(_JoinRows):
    """Each row has an id or a user."""

    ids: IdColumn
    users: IdColumn
    boards: IdColumn
    items: list[list[str]] | ListColumn  # non-empty, and as listed: an item may repeat
    slots: list[list[int] | None] | ListColumn  # aligned with `items`, from 1
    item_tokens: TokenBuffer | None = None  # all `items` in order, if validation has built them

    @cached_property
    def item_bounds(self) -> Ints:
        """Row k has the items from item_bounds[k] up to item_bounds[k + 1]."""
        items = self.items
        sizes = items.sizes if isinstance(items, ListColumn) else list(map(len, items))
        return np.append(0, np.cumsum(sizes, dtype=np.int64))


@dataclass(frozen=True)
class ClickRows(_JoinRows):
    """Each row has an impression id or a user."""

    impressions: IdColumn
    users: IdColumn
    items: list[str] | StringColumn
