"""The choice probabilities and transition rates of the model.

A member's strength is its weight times its slot multiplier, and a set's strength is the sum over
its members. A win of i in set S adds wins / f(S) to the rate j→i of every other member j. Under
"asr", f(S) = |S|. Under "asr-mle" (`mle`), f(S) is the strength of S. Rates are linear in `wins`,
so passing wins times the strength of j gives the flow j→i.

Each function accepts scalars in a kernel, and scalars or NumPy arrays in Python.
"""

from typing import TypeVar

from streamrank.common.array_types import Floats
from streamrank.common.jit import jit_polymorphic

Values = TypeVar("Values", float, Floats)

MIN_ITEM_WEIGHT, MAX_ITEM_WEIGHT = 1e-250, 1e250


@jit_polymorphic
def compute_choice_probability(strength: Values, set_strength: Values) -> Values:
    """Compute the probability that a member with `strength` wins in its set."""
    return strength / set_strength


@jit_polymorphic
def compute_asr_rate(wins: Values, set_size: Values | float) -> Values:
    """Compute the "asr" rate, which does not depend on the weights."""
    return wins / set_size


@jit_polymorphic
def compute_set_rate(
    wins: Values, set_strength: Values, set_size: Values | float, mle: bool
) -> Values:
    """Compute the rate to a member with `wins` from each other member of its set."""
    return wins / set_strength if mle else compute_asr_rate(wins, set_size)


@jit_polymorphic
def compute_pair_rate(wins: Values, pair_strength: Values, mle: bool) -> Values:
    """Compute the rate from the loser of a pair to its winner."""
    return compute_set_rate(wins, pair_strength, 2.0, mle)


@jit_polymorphic
def compute_anchor_rate(weight: Values, prior: Values, mle: bool) -> Values:
    """Compute the rate in each direction between an item and the anchor, whose weight is 1."""
    return compute_pair_rate(prior, weight + 1, mle)


@jit_polymorphic
def compute_anchor_information(weight: Values, prior: Values | float) -> Values:
    """Compute n · p · (1 − p) for an item's n = 2 · `prior` comparisons with the anchor."""
    return 2 * prior * compute_choice_probability(weight, 1 + weight) / (1 + weight)
