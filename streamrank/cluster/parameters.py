"""A board's parameters other than the weights. The coordinator fits them, and shards store them."""

from typing import NamedTuple

import numpy as np

from streamrank.boards import Board
from streamrank.common.array_types import Floats
from streamrank.config.model_options import ModelOptions
from streamrank.model.parameter_blocks import INITIAL_AUTO_PRIOR
from streamrank.storage.store import SLOT_COUNT


class BoardParameters(NamedTuple):
    prior: float
    multipliers: Floats  # SLOT_COUNT values with `position_bias`, and otherwise one
    coefficients: Floats  # by feature
    tie_score: float


def create_parameters(options: ModelOptions) -> BoardParameters:
    """Return the values before the first solve."""
    prior = INITIAL_AUTO_PRIOR if options.prior == "auto" else float(options.prior)
    multipliers = np.ones(SLOT_COUNT if options.position_bias else 1)
    return BoardParameters(prior, multipliers, np.zeros(len(options.features)), 0.0)


def read_parameters(board: Board) -> BoardParameters:
    multipliers = board.store.arrays.multipliers[board.record["multipliers"]]
    slot_count = SLOT_COUNT if board.options.position_bias else 1
    coefficients, tie_score = board.coefficients.copy(), float(board.record["tie_score"])
    return BoardParameters(board.prior, multipliers[:slot_count].copy(), coefficients, tie_score)


def write_parameters(board: Board, parameters: BoardParameters) -> None:
    record = board.record
    record["prior"], record["tie_score"] = parameters.prior, parameters.tie_score
    board.coefficients[:] = parameters.coefficients
    if board.options.position_bias:
        board.store.arrays.multipliers[record["multipliers"]] = parameters.multipliers
