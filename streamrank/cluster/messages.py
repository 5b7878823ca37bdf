"""The messages that workers send to the coordinator about their boards.

A shard numbers a board's nodes from 1, in the order of its own catalogue. Node 0 is reserved for
the no-choice item, even without `no_choice`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from streamrank.boards import StoreSizes
from streamrank.cluster.parameters import BoardParameters
from streamrank.common.array_types import Flags, Floats, Ints, RecordArray
from streamrank.state import State

T = TypeVar("T")


class ShardGroup(Protocol):
    """The coordinator's interface to all shards."""

    def __len__(self) -> int: ...

    def call_all(self, method: Callable[..., T], arguments: Iterable[tuple[Any, ...]]) -> list[T]:
        """Call the `Shard` method on all shards concurrently, with one argument tuple for each."""

    def export_state(self) -> State: ...


@dataclass(frozen=True)
class ShardChanges:
    """The changes to a shard since its previous report."""

    newest_times: dict[str, float]  # changed board → the newest `ts` on this shard
    has_retractions: bool  # if so, any of these boards may have a negative count
    pairwise_names: set[str]  # those of these boards that this shard has converted
    sizes: StoreSizes


@dataclass(frozen=True)
class ShardSummary:
    """One shard's per-item data for one board."""

    known_node_count: int  # nodes included in earlier summaries
    new_names: list[str]  # the item ids of the remaining nodes
    new_weights: Floats  # their weights, which may come from a checkpoint
    event_count: int
    entry_count: int
    comparisons: Floats  # by node
    nodes: Ints  # the nodes that have counts; item messages are aligned with them
    is_live: Flags  # aligned with `nodes`: whether a count is non-negligible after decay
    components: Ints  # aligned with `nodes`
    marked: Ints  # the nodes that have a hidden mark
    marks: RecordArray  # aligned with `marked`
    parameters: BoardParameters | None  # in the first summary; they may come from a checkpoint
    no_choice_weight: float
    has_pairs: bool  # whether the board has plain pairs
    has_terms: bool  # see `boards.term_solving`
    slot_count: int  # the display slots observed, at least 1; 0 without `position_bias`
    decay_sums: tuple[float, float]  # Σ d and Σ d² over the events' current decay factors d


class BlockStatistics(NamedTuple):
    """One shard's sums for the parameter blocks of one board, in decayed units."""

    slots: Floats | None  # see `sum_slot_statistics`
    items: Floats | None  # see `sum_prior_statistics`


class FlowMessage(NamedTuple):
    """One shard's reply in an iteration."""

    flows: Floats  # rows of inflow and outflow, aligned with the request's weights
    statistics: dict[str, BlockStatistics]  # by board
