"""The display scales for scores."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ScoreScale:
    name: str
    origin: float  # the displayed value of a score of 0
    unit: float
    digits: int

    def __call__(self, score: float) -> float:
        return self.origin + self.unit * score

    def format_score(self, score: float) -> str:
        return f"{self(score):{'' if self.origin else '+'}z.{self.digits}f}"


SCORE = ScoreScale("score", 0.0, 1.0, 3)
ELO = ScoreScale("elo", 1000.0, 400 / math.log(10), 0)  # 400 points are odds of ten to one
SCALES = {scale.name: scale for scale in (SCORE, ELO)}
