"""Text on a snapshot's anchor, coefficients and draws, for the table, plot and notebook view."""

from streamrank.snapshot.prediction import PredictionQueries, compute_outcome_probabilities
from streamrank.snapshot.records import Z95, Coefficient
from streamrank.snapshot.scales import SCORE, ScoreScale

CAUTIOUS_ANCHOR_NOTE = "The covariance is not available, so the intervals are upper bounds."


def describe_terms(snapshot: PredictionQueries, scale: ScoreScale = SCORE) -> list[str]:
    """Return one line for each fact that applies. The ids and names in them are not escaped."""
    lines = []
    if anchor := snapshot.anchor:
        value = scale.format_score(anchor.value)
        lines.append(f"Scores and intervals are relative to {anchor.item}, at {value}.")
        if anchor.cautious:
            lines.append(CAUTIOUS_ANCHOR_NOTE)
    if snapshot.coefficients:
        lines.append(f"Coefficients, in {scale.name} per unit, with 95% intervals:")
        labels = [name + ":relative" * c.relative for name, c in snapshot.coefficients.items()]
        width = max(map(len, labels))
        for label, coefficient in zip(labels, snapshot.coefficients.values(), strict=True):
            lines.append(f"  {label:{width}}  {_format_coefficient(coefficient, scale)}")
    if snapshot.tie_score is not None:
        interval = ""
        if snapshot.tie_se is not None:
            scores = (snapshot.tie_score + z * snapshot.tie_se for z in (-Z95, Z95))
            lower, upper = (compute_outcome_probabilities(0, 0, score).draw for score in scores)
            interval = f" (95% interval {lower:.1%} to {upper:.1%})"
        lines.append(
            f"Equal sides draw {snapshot.even_draw_probability:.1%} of the time{interval}."
        )
    return lines


def _format_coefficient(coefficient: Coefficient, scale: ScoreScale) -> str:
    if not coefficient.identified:
        return "not identified: the data cannot separate it from the scores and other features"
    margin = "" if coefficient.se is None else f" ±{Z95 * scale.unit * coefficient.se:.3g}"
    return f"{scale.unit * coefficient.value:+z.4g}{margin}"
