"""The settings that are tried for each method, and their extension past an edge of the grid."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from streamrank.batch.evaluation.results import ELO, GLICKO, MODEL, CandidateResult
from streamrank.batch.evaluation.summary import LogSummary
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions, format_duration, parse_duration

Axes = dict[str, Sequence[Any]]

UNIFORM, POPULARITY, CTR, POSITION_CTR = "uniform", "popularity", "ctr", "position_ctr"
ELO_KS = (4, 8, 12, 16, 24, 32, 48, 64, 96)
_PRIORS = (0.25, 1.0, 4.0, "auto")
_SPAN_FRACTIONS = (1 / 8, 1 / 32, 1 / 128)  # half-lives to try, as fractions of the log's span
_GLICKO_AXES: Axes = {"deviation": (87.5, 175.0, 350.0), "volatility": (0.015, 0.03, 0.06, 0.12)}
_GLICKO_PERIOD_FRACTIONS = (1 / 256, 1 / 4096)  # of the log's span, or of its games if it has none
_SMOOTHINGS = (0.25, 1.0, 4.0, 16.0)
# The ratio between added values, and the bounds of the extension. Half-lives are in seconds.
_EXTENSIONS = {
    "prior": (4, 1 / 256, 4096),
    "smoothing": (4, 1 / 256, 4096),
    "k": (2, 1 / 4, 1536),
    "deviation": (2, 10, 1400),
    "volatility": (2, 1e-4, 1),
    "half_life": (4, 1, 0),  # None is the upper bound
}
_EXTENSION_STEPS = 3  # values added per pass over the log


def get_free_switches(
    summary: LogSummary, options: ModelOptions, overrides: Mapping[str, ModelOptions]
) -> list[str]:
    """Return the boolean options that the grid determines: those that apply and are not set."""
    explicit = options.model_fields_set.union(*(o.model_fields_set for o in overrides.values()))
    switches = ["no_choice"] if summary.has_slate_majority else []
    if summary.has_slate_majority or summary.has_home_sides:
        switches.append("position_bias")
    return [name for name in switches if name not in explicit]


def derive_options(
    options: ModelOptions, overrides: Mapping[str, ModelOptions], settings: Mapping[str, Any]
) -> tuple[ModelOptions, dict[str, ModelOptions]]:
    """Return `options` and `overrides` with `settings` applied, and the default solver."""

    def apply_settings(base: ModelOptions) -> ModelOptions:
        fields = base.model_dump(include=set(ModelOptions.model_fields) - {"solver"})
        fields |= {"margin": False} if settings.get("half_life", "auto") != "auto" else {}
        return ModelOptions.from_values(**{**fields, **settings})

    return apply_settings(options), {name: apply_settings(o) for name, o in overrides.items()}


def build_axes(
    summary: LogSummary,
    options: ModelOptions,
    overrides: Mapping[str, ModelOptions],
    grid: Mapping[str, Sequence[Any]],
) -> dict[str, Axes]:
    """Return the values to try, by method and setting. `grid` replaces the model's defaults."""
    half_lives = [
        None,
        *(format_duration(summary.span * f) for f in _SPAN_FRACTIONS if summary.span),
    ]
    needs_mle = summary.has_teams or any(
        board.position_bias
        or board.max_set_members is not None
        or board.features
        or board.tie_model != "half"
        for board in (options, *overrides.values())
    )
    model: Axes = {
        "estimator": ["asr-mle"] if needs_mle else ["asr-mle", "asr"],
        "half_life": [None] if options.set_prior else half_lives + ["auto"] * bool(summary.span),
        "prior": _PRIORS,
    }
    if options.fixed_half_life and summary.span:
        model["half_life"] = [*model["half_life"], _format_exact_duration(options.fixed_half_life)]
    if options.prior:
        model["prior"] = [*_PRIORS, options.prior]
    model |= grid
    if summary.has_margins and "auto" in model["half_life"]:
        model.setdefault("margin", [False, True])
    if list(model.get("margin", ())) == [True] and not summary.has_margins:
        raise OptionError('margin can be tried only if games have "scores", or score columns')
    if summary.span is None and any(model["half_life"]):
        raise OptionError('a half-life can be tried only if every event has a "ts"')
    switches: Axes = {
        name: [True] if name == "no_choice" and summary.needs_no_choice else [False, True]
        for name in get_free_switches(summary, options, overrides)
    }
    axes = {MODEL: model | switches, ELO: {"k": ELO_KS, **switches}}
    boards = options, *overrides.values()
    has_other_outcomes = any(board.no_choice or board.tie_model != "half" for board in boards)
    if summary.game_count == summary.comparison_count and not has_other_outcomes:
        periods = [
            format_duration(summary.span * f) if summary.span else math.ceil(summary.game_count * f)
            for f in _GLICKO_PERIOD_FRACTIONS
        ]
        is_biased = any(board.position_bias for board in boards)
        home = switches.get("position_bias", [True] * is_biased)
        axes[GLICKO] = {
            "period": periods,
            **_GLICKO_AXES,
            **({"position_bias": home} if home else {}),
        }
    if summary.is_slate_log:
        no_click: Axes = {"no_click": ["constant", "scaled"][: 1 + bool(summary.unclicked_count)]}
        decay: Axes = {"half_life": half_lives}
        counting: Axes = {"smoothing": _SMOOTHINGS, **decay}
        axes |= {UNIFORM: decay | no_click, POPULARITY: counting, CTR: counting | no_click}
        axes[POSITION_CTR] = axes[CTR] | {"slot_smoothing": (2.0, 32.0)}
    return axes


def _format_exact_duration(seconds: float) -> str:
    rounded = format_duration(seconds)
    return rounded if parse_duration(rounded) == seconds else f"{seconds}s"


def generate_settings(axes: Axes, auto_prior: object = None) -> Iterator[dict[str, Any]]:
    """Yield the valid combinations of `axes`.

    half_life "auto" needs no tuning, so it gets only the prior `auto_prior`, unless that is None.
    """
    for values in product(*map(dict.fromkeys, axes.values())):
        settings = dict(zip(axes, values, strict=True))
        is_auto = settings.get("half_life") == "auto"
        if settings.get("estimator") == "asr" and (is_auto or settings.get("position_bias")):
            continue
        if auto_prior in (None, settings["prior"]) if is_auto else not settings.get("margin"):
            yield settings


def extend_settings(
    results: list[CandidateResult], fixed_names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield settings beyond each edge at which the best of the sorted `results` lies.

    The settings in `fixed_names` are not extended. The value "auto" is disregarded.
    """
    results = [result for result in results if result.settings.get("half_life") != "auto"]
    for name, (ratio, lower_bound, upper_bound) in _EXTENSIONS.items():
        if not results or name in fixed_names or name not in results[0].settings:
            continue
        ranked = [result.settings for result in results if result.settings[name] != "auto"]
        if (best := ranked[0])[name] is None:
            continue
        value = parse_duration(best[name])  # also accepts a plain number
        values = [parse_duration(settings[name]) for settings in ranked if settings[name]]
        if min(values) < value < max(values):
            continue
        is_lowest = value == min(values)
        for step in range(1, _EXTENSION_STEPS + 1):
            added = value * float(ratio) ** (-step if is_lowest else step)
            if added >= lower_bound if is_lowest else added <= upper_bound:
                yield {**best, name: format_duration(added) if name == "half_life" else added}
