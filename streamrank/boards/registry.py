"""The boards of one store by name and by index, with their options."""

from collections.abc import Mapping

import numpy as np

from streamrank.boards.board import Board
from streamrank.boards.decay import RateHistory
from streamrank.boards.dynamic_board import DynamicBoard
from streamrank.boards.forecaster import Forecaster
from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_no_alloc
from streamrank.config.model_options import ModelOptions
from streamrank.events import EventBatch
from streamrank.events.flattening import tokenize_strings
from streamrank.events.grammar import INVALID
from streamrank.storage.hashing import Words, create_hash_table, find_key, insert_key, reserve_keys
from streamrank.storage.rows import grow_array
from streamrank.storage.store import CountStore

DEFAULT_BOARD = "default"
UNKNOWN, NO_BOARD = -1, -2


class BoardRegistry:
    def __init__(self, options: ModelOptions, overrides: Mapping[str, ModelOptions]) -> None:
        self.store = CountStore()
        self.options, self.overrides = options, overrides
        self.boards: list[Board] = []
        self.by_name: dict[str, Board] = {}
        self.rate_histories: dict[int, RateHistory] = {}  # by index, if half_life has changed
        self.id_hashes: Words = np.zeros(0, np.uint64)  # by item; the same in every process
        self.member_limits: Floats = np.zeros(0)  # by board: `max_set_members`, or infinity
        self._table = create_hash_table()
        self.requires_sets = any(o.requires_sets for o in (options, *overrides.values()))
        self.feature_count = max(len(o.features) for o in (options, *overrides.values()))
        self.has_davidson = any(o.tie_model == "davidson" for o in (options, *overrides.values()))
        self.has_only_plain_pairs = not any(
            board_options.set_prior or board_options.no_choice or board_options.position_bias
            for board_options in (options, *overrides.values())
        )
        dynamic = [o for o in (options, *overrides.values()) if o.is_dynamic]
        has_slots = any(o.position_bias for o in dynamic)
        self.forecaster = Forecaster(self.feature_count, has_slots) if dynamic else None

    def get_options(self, name: str) -> ModelOptions:
        return self.overrides.get(name, self.options)

    def create_boards(self, names: list[str]) -> None:
        first = len(self.boards)
        self.boards += list(map(self._create_board, names))
        self.by_name.update(zip(names, self.boards[first:], strict=True))
        limits = [board.options.max_set_members for board in self.boards[first:]]
        limits_or_infinity = [np.inf if limit is None else limit for limit in limits]
        self.member_limits = np.append(self.member_limits, limits_or_infinity)
        self._table = reserve_keys(self._table, len(self.boards))
        _insert_board_keys(self._table, tokenize_strings(names).fingerprints, first)

    def _create_board(self, name: str) -> Board:
        options, forecaster = self.get_options(name), self.forecaster
        if forecaster and options.is_dynamic:
            board: Board = DynamicBoard(self.store, name, options, forecaster)
        else:
            board = Board(self.store, name, options)
        if forecaster:
            forecaster.add_board(board.index, options)
        return board

    def set_id_hashes(self, items: Ints | slice, fingerprints: Words) -> None:
        """Store the hashes of newly registered `items`, given their ids' `fingerprints`."""
        self.id_hashes = grow_array(self.id_hashes, self.store.get_count("items"))
        self.id_hashes[items] = fingerprints[:, 0]

    def find_oversized_boards(self, member_counts: Ints) -> Ints:
        """Return the full-likelihood boards whose `member_counts` exceed `max_set_members`."""
        is_oversized = member_counts > self.member_limits
        return np.flatnonzero(is_oversized & ~self.store.boards["is_pairwise"])

    def find_boards(self, events: EventBatch) -> tuple[Ints, int]:
        """Return each event's board (an index, UNKNOWN or NO_BOARD) and the UNKNOWN count."""
        default = self.by_name.get(DEFAULT_BOARD)
        indices = np.empty(len(events), np.int64)
        default_index = UNKNOWN if default is None else default.index
        headers, keys = events.event_headers, events.tokens.fingerprints
        return indices, _find_board_indices(self._table, headers, keys, default_index, indices)


def get_board_names(events: EventBatch, indices: Ints) -> list[str]:
    """Return the board name of each of `events[indices]`."""
    tokens = events.event_headers["board"][indices]
    names = np.full(len(tokens), DEFAULT_BOARD, object)
    names[tokens >= 0] = events.tokens.decode_strings(tokens[tokens >= 0])
    return list(names.tolist())


@jit_no_alloc
def _insert_board_keys(table: Words, fingerprints: Words, first: int) -> None:
    for index in range(len(fingerprints)):
        insert_key(table, fingerprints[index, 0], fingerprints[index, 1], first + index)


@jit_no_alloc
def _find_board_indices(
    table: Words, headers: RecordArray, fingerprints: Words, default_index: int, indices: Ints
) -> int:
    unknown_count = 0
    for event in range(len(headers)):
        token = headers[event].board
        if headers[event].shape == INVALID:
            indices[event] = NO_BOARD
        elif token >= 0:
            indices[event] = find_key(table, fingerprints[token, 0], fingerprints[token, 1])
        else:
            indices[event] = default_index
        unknown_count += indices[event] == UNKNOWN
    return unknown_count
