"""The input that solvers and parameter blocks share."""

from typing import NamedTuple

import numpy as np

from streamrank.common.array_types import Flags, Floats, Ints

# Pseudo-wins and pseudo-losses of the no-choice intercept under "asr-mle". They keep it finite.
INTERCEPT_PRIOR = 1e-3


class RankingProblem(NamedTuple):
    """The part of the store that is being solved."""

    boards: Ints  # ascending board indices
    nodes: Ints  # the indices of the items that have counts; a board's no-choice item is its last
    components: Ints  # the component index of each node
    priors: Floats  # the prior strength of each node, in the units of the stored counts
    mle: bool


def compute_node_priors(priors: Floats | float, is_no_choice: Flags, mle: bool) -> Floats:
    """Compute each node's prior strength, in comparisons, from that of its board in `priors`.

    Under "asr" the no-choice item is an ordinary item. With a prior of 0 no node has an anchor.
    """
    return np.where(is_no_choice & mle & (priors > 0), INTERCEPT_PRIOR, priors)
