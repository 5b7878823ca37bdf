"""The arrays that hold the counts, rows and weights of all boards, and their resizing.

All boards share one store, so one kernel call adds a batch for any number of boards. A pair is an
edge, listed in the winner's row and in the loser's. Any other choice set has its own win counts,
and an entry in the row of each member. A long ranking has the same records as a set, in a separate
list and with no entries in its members' rows. A choice with features, teams or a draw outcome is a
general row, in a table of its own (see storage.general_rows).
"""

from typing import Any, NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints, RecordArray, create_record_dtype
from streamrank.common.jit import jit_inline
from streamrank.storage import arenas, edge_index, rows
from streamrank.storage.general_table import GeneralTable
from streamrank.storage.hashing import Words, create_hash_table, reserve_keys
from streamrank.storage.rows import SparseRows, create_rows, grow_array, grow_sparse_array

NEGLIGIBLE_COUNT = 1e-12  # a count at or below this is treated as zero
MIN_ALIGNED_HALF_LIFE = 1e-3  # seconds; epoch times cannot resolve the multiples of a shorter one
SLOT_BITS = 7
SLOT_COUNT = 1 << SLOT_BITS  # display slots with their own multiplier; higher slots use the last
_MOVES_PER_ENTRY = 8  # arena entries that a compaction moves for each one that is added
_MOVES_PER_SOLVE = 1 << 21


ITEM = create_record_dtype(
    comparisons="f8",
    loss_total="f8",  # the sum of the counts of the pairs that the item lost
    max_count="f8",  # the largest count in any of the item's pairs and sets; 0 if it has none
    board="u4",
    parent="u4",  # the union-find parent within its connected component
)
MARK = create_record_dtype(time="f8", hidden="?", is_recorded="?")
SET = create_record_dtype(
    total_weight="f8",  # the sum of the members' weights, each times its slot's multiplier
    win_total="f8",  # the sum of the members' effective wins
    start="u8",
    size="u4",
    previous_set="i4",  # the index of the previous record in the board's list, or −1
)
# In a set, `offset` is the member's offset in its item's row of `memberships`. In a ranking, it is
# the member's value of `Counts.opponent_offsets`.
MEMBER = create_record_dtype(wins="f8", item="u4", offset="u4", slot="u1")
RANKING_FLOW = create_record_dtype(
    inflow="f8",  # the flow into the item from all rankings
    outflow="f8",  # the rate out of the item in all rankings
    information="f8",  # Σ n · p · (1 − p) over the item's choices in all rankings
    opponent_strength="f8",  # scratch space: of the lower-ranked members of the current ranking
)
BOARD = create_record_dtype(
    half_life="f8",  # seconds; 0 disables decay
    landmark="f8",  # counts are stored as of this time (forward decay)
    newest_time="f8",
    rate_changed_at="f8",  # when half_life last changed, or −inf
    decay_sum="f8",  # Σ weight · decay factor over the events, as of `landmark`
    squared_decay_sum="f8",  # Σ weight · (decay factor)²
    # The largest count that a retraction has reduced, up to LARGE_COUNT, as of `landmark`. Its
    # rounding error can outlast it in the same cell.
    retracted_peak="f8",
    prior="f8",
    set_prior="f8",
    tie_score="f8",  # the intercept of the draw outcome, under Davidson's model
    events="i8",
    pending_batch="i8",  # the first batch to change the board since its last solve, or 0
    entries="i8",  # the number of edges, and of members of sets and general rows
    general_members="i8",  # the number of members of general rows
    zero_entries="i8",  # the number of entries with a zero count
    set_members="i8",  # the number of members of the sets and rankings that have a non-zero count
    peak_set_members="i8",  # the maximum of `set_members` since the board was created or loaded
    last_set="i4",
    last_ranking="i4",
    no_choice_index="i4",  # the index of the no-choice item, or −1
    multipliers="i4",  # row index in `multipliers`; row 0 is all ones (no position bias)
    slots="i4",  # the number of display slots up to the last one that has counts
    feature_count="i4",
    is_davidson="?",  # a two-sided event has a draw outcome
    residual_mode="u1",  # the estimator for which the solver residuals are maintained, or 0
    has_decreased="?",  # a count has decreased since the mixing rate was last tested
    is_pairwise="?",  # every choice is counted as pairs; see boards.pairwise
    requires_sets="?",  # the options need every ranking to be stored as sets
    has_negative_wins="?",  # a member of a set or ranking may have a negative count
    stale="?",  # a count was removed, so `recount_board` must recompute maxima and components
)
TOTALS = create_record_dtype(boards="i8", items="i8", edges="i8", sets="i8", members="i8")


class StoreArrays(NamedTuple):
    """The store's arrays, as one tuple that is passed to kernels."""

    totals: RecordArray  # one record
    boards: RecordArray
    multipliers: Floats
    items: RecordArray
    weights: Floats
    residuals: Floats  # see model.solvers.incremental
    won: SparseRows  # by winner: the loser and the signed count. These are the rows of P̂ᵀ, unscaled
    lost: SparseRows  # the same edges by loser
    memberships: SparseRows  # by item: set << SLOT_BITS | slot, and the member's wins in that set
    sets: RecordArray
    members: RecordArray
    set_table: Words
    member_residuals: Floats  # of the members' wins; see storage.summation
    comparison_residuals: Floats  # of the items' comparisons
    ranking_flows: RecordArray  # by item; empty until the store has a ranking


@jit_inline
def get_set(arrays: StoreArrays, entry: Any) -> Any:
    """Return the SET record that index `entry` of `arrays.memberships` refers to."""
    return arrays.sets[arrays.memberships.indices[entry] >> np.uint64(SLOT_BITS)]


@jit_inline
def get_multiplier(arrays: StoreArrays, multiplier_row: int, entry: Any) -> Any:
    """Return the slot multiplier of the member at index `entry` of `arrays.memberships`."""
    slot = arrays.memberships.indices[entry] & np.uint64(SLOT_COUNT - 1)
    return arrays.multipliers[multiplier_row, slot]


class CountStore:
    """The owner of the arrays. Update kernels cannot allocate, so capacity is reserved here."""

    def __init__(self) -> None:
        self.totals = np.zeros(1, TOTALS)
        self.arrays = StoreArrays(
            totals=self.totals,
            boards=np.zeros(0, BOARD),
            multipliers=np.ones((1, SLOT_COUNT)),
            items=np.zeros(0, ITEM),
            weights=np.ones(0),
            residuals=np.zeros(0, np.float32),
            won=create_rows(np.uint32, has_residuals=True),
            lost=create_rows(np.uint32),
            memberships=create_rows(np.uint64),
            sets=np.zeros(0, SET),
            members=np.zeros(0, MEMBER),
            set_table=create_hash_table(),
            member_residuals=np.zeros(0),
            comparison_residuals=np.zeros(0),
            ranking_flows=np.zeros(0, RANKING_FLOW),
        )
        self.item_table = create_hash_table()
        self.edge_index = edge_index.create_edge_index()
        self.marks = np.zeros(0, MARK)
        self.se = np.zeros(0)
        self.limits: Floats = np.zeros(0, np.float32)
        self.scratch = np.zeros(0, np.int32)  # one cell per item, for temporary use by any kernel
        self.general = GeneralTable(is_likelihood=True)
        # The draws that pairs and two-member sets count as half wins, for standard errors.
        self.pair_draws = GeneralTable(is_likelihood=False)
        self.coefficients = np.zeros((0, 0))  # by board and feature
        self.has_deadline = False  # whether the current solve has a time limit
        self._biased_board_count = 0

    def get_count(self, kind: str) -> int:
        """Return the number of records of `kind`: boards, items, edges, sets or members."""
        return int(self.totals[kind][0])

    @property
    def boards(self) -> RecordArray:
        return self.arrays.boards[: self.get_count("boards")]

    @property
    def nbytes(self) -> int:
        """The bytes in use, counting only the allocated part of each arena."""
        item_arrays = self.item_table, self.marks, self.se, self.limits, self.scratch
        total = sum(array.nbytes for array in item_arrays)
        total += edge_index.count_index_bytes(self.edge_index)
        total += self.general.nbytes + self.pair_draws.nbytes + self.coefficients.nbytes
        for name, value in self.arrays._asdict().items():
            if isinstance(value, SparseRows):
                total += arenas.count_allocated_entries(value) * arenas.get_entry_bytes(value)
                total += value.spans.nbytes
            elif not name.endswith("_residuals"):  # their pages are mostly unmapped
                total += value.nbytes
        return total

    def replace_arrays(self, **fields: Any) -> None:
        self.arrays = self.arrays._replace(**fields)

    def release_arrays(self) -> None:
        """Free the counts. The store must not be used afterwards."""
        self.arrays, self.edge_index = CountStore().arrays, edge_index.create_edge_index()
        self.general.clear_rows()
        self.pair_draws.clear_rows()

    def repack_arena(self, name: str, extra_entries: Ints) -> None:
        """Repack the rows in field `name` of `arrays`, reserving `extra_entries` for each row."""
        self.replace_arrays(**{name: arenas.repack_rows(getattr(self.arrays, name), extra_entries)})

    def reserve_row_growth(self, *names: str) -> None:
        """Ensure that each of the arenas `names` can grow its longest row."""
        for name in names:
            if arenas.is_arena_full(arena := getattr(self.arrays, name)):
                arenas.advance_compaction(arena)
                self.replace_arrays(**{name: arenas.start_compaction(arena, is_growing=True)})

    def advance_compactions(self, added_count: int, *names: str) -> None:
        """Continue compacting the arenas `names`, before `added_count` entries are added."""
        for name in names:
            arenas.advance_compaction(getattr(self.arrays, name), _MOVES_PER_ENTRY * added_count)

    def defragment_rows(self) -> None:
        """Put the fragmented pair arenas in item order, or part of each if `has_deadline`."""
        entry_count = _MOVES_PER_SOLVE if self.has_deadline else arenas.UNLIMITED
        for name in ("won", "lost"):
            if arenas.is_compacting(arena := getattr(self.arrays, name)):
                arenas.advance_compaction(arena, entry_count)
                if self.has_deadline:
                    continue
            if arenas.is_fragmented(arena, self.get_count("edges")):
                arena = arenas.start_compaction(arena, is_growing=self.has_deadline)
                self.replace_arrays(**{name: arena})
                arenas.advance_compaction(arena, entry_count)

    def add_board(
        self, half_life: float | None, set_prior: float, no_choice: bool, position_bias: bool
    ) -> int:
        """Add an empty board and return its index."""
        index = self.get_count("boards")
        self.totals["boards"] += 1
        if index == len(self.arrays.boards):
            self.replace_arrays(boards=grow_array(self.arrays.boards, index + 1))
        board = self.arrays.boards[index]
        board["half_life"], board["set_prior"] = half_life or 0, set_prior
        board["landmark"] = board["newest_time"] = board["rate_changed_at"] = -np.inf
        board["last_set"] = board["last_ranking"] = board["no_choice_index"] = -1
        if no_choice:
            self.reserve_items(1)
            board["no_choice_index"] = item = self.get_count("items")
            self.totals["items"] += 1
            self.arrays.items[item] = (0, 0, 0, index, item)
        if position_bias:
            self._biased_board_count += 1
            board["multipliers"] = row = self._biased_board_count
            self.replace_arrays(multipliers=grow_array(self.arrays.multipliers, row + 1, 1))
        return index

    def set_feature_count(self, board: int, feature_count: int) -> None:
        """Give `board` `feature_count` coefficients, and widen the general rows to hold them."""
        self.arrays.boards["feature_count"][board] = feature_count
        self.general.reserve_features(feature_count)
        if (missing_count := feature_count - self.coefficients.shape[1]) > 0:
            self.coefficients = np.pad(self.coefficients, ((0, 0), (0, missing_count)))
        self.coefficients = grow_array(self.coefficients, board + 1)

    def reserve_items(self, count: int) -> None:
        size, arrays = self.get_count("items") + count, self.arrays
        self.item_table = reserve_keys(self.item_table, size)
        if size <= len(arrays.items):
            return
        self.marks, self.scratch = grow_array(self.marks, size), grow_array(self.scratch, size)
        self.se, self.limits = grow_array(self.se, size, np.nan), grow_array(self.limits, size)
        is_indexed = grow_array(self.edge_index.is_indexed, size)
        self.edge_index = self.edge_index._replace(is_indexed=is_indexed)
        self.replace_arrays(
            items=grow_array(arrays.items, size),
            comparison_residuals=grow_sparse_array(arrays.comparison_residuals, len(self.se)),
            weights=grow_array(arrays.weights, size, 1),
            residuals=grow_array(arrays.residuals, size),
            won=rows.grow_spans(arrays.won, size),
            lost=rows.grow_spans(arrays.lost, size),
            memberships=rows.grow_spans(arrays.memberships, size),
        )
        if len(arrays.ranking_flows):
            self.reserve_ranking_flows()

    def reserve_ranking_flows(self) -> None:
        flows = grow_array(self.arrays.ranking_flows, len(self.arrays.items))
        self.replace_arrays(ranking_flows=flows)

    def reserve_edge_keys(self, count: int) -> None:
        self.edge_index = edge_index.reserve_edge_keys(self.edge_index, count)

    def reserve_projected_edges(self, factor: int) -> None:
        """Reserve `factor` times the current edge count, capped at all ordered pairs of items."""
        edges, items = self.get_count("edges"), self.get_count("items")
        if (count := min(factor * edges, items * (items - 1)) - edges) > edges:
            for name in ("won", "lost"):
                self.repack_arena(name, np.full(items, count // items))

    def reserve_sets(self, count: int, member_count: int) -> None:
        size = self.get_count("sets") + count
        grown_members = grow_array(self.arrays.members, self.get_count("members") + member_count)
        self.replace_arrays(
            set_table=reserve_keys(self.arrays.set_table, size),
            sets=grow_array(self.arrays.sets, size),
            members=grown_members,
            member_residuals=grow_sparse_array(self.arrays.member_residuals, len(grown_members)),
        )
