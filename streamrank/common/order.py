"""The sort orders of a ranking."""

from typing import Literal

Order = Literal["score", "lower"]  # by score, or by the lower 95% confidence bound of the score
