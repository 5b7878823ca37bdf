"""The constants and arrays of the forecast model. docs/forecasts.md describes the model.

Time is measured in paces. A board's pace is the mean interval between one item's events, so no
constant depends on the stream's time scale.
"""

from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Floats, Ints, RecordArray, create_record_dtype

# By level: the variance that a strength gains per pace, and its rate of reversion to 0.
DRIFT_RATES = (0.0, 3e-5, 1e-3, 8e-3, 3e-2)
REVERSION_RATES = (0.0, 0.0, 0.0, 0.0, 0.05)
LEVEL_COUNT = len(DRIFT_RATES)
VARIANCE_LEVEL, MIDDLE_LEVEL, FAST_LEVEL = 1, 2, 3
ACTIVITY_PACES = (4.0, 1024.0, 64.0)  # the time constants of an item's decayed event counts
ACTIVITY_COUNT = len(ACTIVITY_PACES)
# The fraction of an event's information that reduces a variance. Below 1, because the filters
# ignore the covariance between items.
INFORMATION_FRACTION = 0.5

# The columns of `ForecastArrays.items`. A row of zeros is an item without events.
MEANS, VARIANCES, ACTIVITIES = 0, LEVEL_COUNT, 2 * LEVEL_COUNT
# Running means over the item's opponents: of their strength, of their own OPPONENT_STRENGTH, and
# of their log activity minus the item's.
OPPONENT_STRENGTH, INDIRECT_STRENGTH, OPPONENT_ACTIVITY = range(13, 16)
ITEM_COLUMN_COUNT = 16

# The terms of the blend. The first LEVEL_COUNT are the levels' means. `score` sums the terms
# before OFFSET_TERMS, and `offset` the rest of the item's terms.
OPPONENT_TERM, INDIRECT_TERM, SHRINKAGE_TERM, OPPONENT_ACTIVITY_TERM = range(5, 9)
OFFSET_TERMS, SATURATION_TERMS, LOG_ACTIVITY_TERMS = 8, 9, 12
ITEM_TERM_COUNT = 15
NO_CHOICE_TERM, TIE_TERM, FEATURE_TERMS = range(ITEM_TERM_COUNT, ITEM_TERM_COUNT + 3)
# Each level has its own coefficient for the terms from this one on.
CONTEXT_TERMS = ITEM_TERM_COUNT - 1

# The last axis of `ForecastArrays.contexts` and `slots`, and the rows of `blends`.
VALUE, INFORMATION = range(2)
WEIGHTS, GRADIENT, SQUARED_RANGES = range(3)

ITEM_CLOCK = create_record_dtype(
    time="f8",  # of the item's newest event
    weight="f8",  # the signed sum of its events' weights
    # The term CONTEXT_TERMS, filtered with the gain of MIDDLE_LEVEL. The levels' means have
    # compensated for this part of its effect, so `score` includes that part and `offset` does not.
    absorbed_activity="f8",
)
FORECAST_BOARD = create_record_dtype(
    time="f8",  # of the board's newest event
    gap_sum="f8",  # the decayed sum of the intervals between one item's events, in seconds
    gap_weight="f8",
    gap_count="f8",
    squared_margin_sum="f8",
    margin_weight="f8",
    event_count="i8",  # excluding retractions
    blended_count="i8",  # `event_count` at the last update of the blend's weights
    slot_count="i8",
)
FORECAST_SETTINGS = create_record_dtype(
    initial_variance="f8",
    term_count="i4",  # 0 unless the board has `half_life = "auto"`
    slot_row="i4",  # the index in `ForecastArrays.slots`, or −1 without `position_bias`
    has_no_choice="?",
    is_davidson="?",
    uses_margin="?",
)


class ForecastArrays(NamedTuple):
    """The state of all boards, by the store's item and board indices."""

    items: Floats  # float32, (item, ITEM_COLUMN_COUNT), as of the item's `time`
    clocks: RecordArray  # ITEM_CLOCK
    settings: RecordArray  # FORECAST_SETTINGS
    boards: RecordArray  # FORECAST_BOARD
    blends: Floats  # (board, 3, term)
    hessians: Floats  # (board, entry): the blend's decayed information, as a packed lower triangle
    contexts: Floats  # (board, term − CONTEXT_TERMS, level, 2)
    slots: Floats  # (slot row, slot, level, 2); the blend's values follow the last level's


class Workspace(NamedTuple):
    """Scratch arrays for one event. Its alternatives are rows: the sides are rows 1 and up."""

    members: Floats  # (participant, ITEM_COLUMN_COUNT): the states at the event's time
    member_terms: Floats  # (participant, ITEM_TERM_COUNT)
    lags: Floats  # by participant: the paces by which the event precedes the item's newest one
    member_rows: Ints  # by participant
    terms: Floats  # (row, term): the sums over a side's members
    variances: Floats  # (row, level): the same
    ranks: Ints  # by row, ascending
    slots: Ints  # by row; −1 for an alternative that is not displayed
    # The next four are by (row, level), and the blend's column follows the last level's.
    utilities: Floats
    gradients: Floats  # of the log-likelihood, by utility
    curvatures: Floats
    expected_wins: Floats
    strengths: Floats  # (row, 2): exp(utility), and its sum over this and the later rows
    vectors: Floats  # (2, term)
    factor: Floats  # (term, term): a Cholesky factor


def create_workspace(size: int, term_count: int) -> Workspace:
    """Allocate a workspace for events of up to `size` participants."""
    row_count = size + 2
    level_shape = row_count, LEVEL_COUNT + 1
    return Workspace(
        np.zeros((size, ITEM_COLUMN_COUNT)),
        np.zeros((size, ITEM_TERM_COUNT)),
        np.zeros(size),
        np.zeros(size, np.int64),
        np.zeros((row_count, term_count)),
        np.zeros((row_count, LEVEL_COUNT)),
        np.zeros(row_count, np.int64),
        np.zeros(row_count, np.int64),
        np.zeros(level_shape),
        np.zeros(level_shape),
        np.zeros(level_shape),
        np.zeros(level_shape),
        np.zeros((row_count, 2)),
        np.zeros((2, term_count)),
        np.zeros((term_count, term_count)),
    )
