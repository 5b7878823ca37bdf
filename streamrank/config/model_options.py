"""The base class of option groups, and the options and limits of the model."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from streamrank.common.errors import OptionError
from streamrank.common.text import find_closest_name

SERVICE_MAX_SET_MEMBERS = 2_000_000
_RELATIVE_SUFFIX = ":relative"
_UNIT_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800, "y": 31_557_600}


def parse_duration(value: object) -> float:
    """Convert a number, a timedelta, or text such as "30d" to seconds."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    match = re.fullmatch(r"\s*([0-9.]+(?:e[+-]?[0-9]+)?)\s*(ms|[smhdwy])?\s*", str(value))
    if not match:
        units = ", ".join(_UNIT_SECONDS)
        raise ValueError(f"{value!r} is not a duration: expected a number and one of {units}")
    return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]


def format_duration(seconds: float) -> str:
    """Round `seconds` to an integer in the largest unit that fits, such as "4y"."""
    unit = next((unit for unit in "ydhm" if _UNIT_SECONDS[unit] <= seconds), "s")
    return f"{max(round(seconds / _UNIT_SECONDS[unit]), 1)}{unit}"


def _parse_half_life(value: object) -> object:
    if value is None or value == "auto":
        return value
    try:
        seconds = parse_duration(value)
    except ValueError as error:
        raise ValueError(f'{error}, or "auto"') from None
    if not 0 < seconds < math.inf:
        raise ValueError(f"{value!r} is not a finite duration greater than 0")
    return seconds


def _parse_prior(value: object) -> object:
    if value == "auto":
        return value
    try:
        strength = float(str(value))
    except ValueError:
        strength = math.nan
    if strength != 0 and not 1e-12 <= strength <= 1e15:
        raise ValueError(f'{value!r} is not "auto", 0, or a number from 1e-12 to 1e15')
    return strength


def _parse_features(value: object) -> object:
    """Split comma-separated text, and validate each entry: NAME or NAME:relative."""
    if isinstance(value, str):
        value = [] if value.strip() in ("", "none") else value.split(",")
    if not isinstance(value, list | tuple) or not all(isinstance(entry, str) for entry in value):
        raise ValueError(f'{value!r} is not a list of names, such as ["length:relative", "bold"]')
    entries = tuple(entry.strip() for entry in value)
    names = [entry.removesuffix(_RELATIVE_SUFFIX) for entry in entries]
    for entry, name in zip(entries, names, strict=True):
        if not name or ":" in name:
            raise ValueError(f"{entry!r} is not NAME or NAME{_RELATIVE_SUFFIX}")
        if names.count(name) > 1:
            raise ValueError(f"{name!r} is listed twice")
    return entries


Features = Annotated[tuple[str, ...], BeforeValidator(_parse_features)]
Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Prior = Annotated[float | Literal["auto"], BeforeValidator(_parse_prior)]


def describe_unknown_key(key: str, known_keys: Iterable[str], kind: str = "option") -> str:
    """Return the error message for an unknown `key`, suggesting the closest of `known_keys`."""
    closest = find_closest_name(key.lower(), known_keys)
    return f"unknown {kind} {key!r}" + (f"; did you mean {closest!r}?" if closest else "")


def format_validation_error(detail: Mapping[str, Any]) -> str:
    """Format one entry of `ValidationError.errors()` as "field: message"."""
    path = ".".join(map(str, detail["loc"]))
    message: str = detail["msg"].removeprefix("Value error, ")
    return f"{path}: {message}" if path else message


class OptionGroup(BaseModel):
    """An immutable, validated group of options."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def from_values(cls, **values: Any) -> Self:
        """Build the group from `values`, or raise one OptionError that lists every problem."""
        try:
            return cls(**values)
        except ValidationError as error:
            messages = [
                describe_unknown_key(str(detail["loc"][0]), cls.model_fields)
                if detail["type"] == "extra_forbidden"
                else format_validation_error(detail)
                for detail in error.errors()
            ]
            raise OptionError("; ".join(messages)) from None


class ModelOptions(OptionGroup):
    """Options of the model that is fitted to one board."""

    estimator: Literal["asr-mle", "asr"] = Field(
        "asr-mle", description="asr-mle: the maximum-likelihood fit. asr: the paper's estimate."
    )
    prior: Prior = Field(
        1.0, description="Pseudo-wins and losses against an average item, or auto."
    )
    set_prior: NonNegative = Field(0.0, description="Pseudo-wins per member of each distinct set.")
    no_choice: bool = Field(False, description="Accept slates in which no item is chosen.")
    half_life: Annotated[float | Literal["auto"] | None, BeforeValidator(_parse_half_life)] = Field(
        None,
        description="Half-life of event weights, such as 30d, or auto to track changing strengths"
        " with no tuning.",
    )
    margin: bool = Field(False, description="Use the margin of scores. Needs half_life auto.")
    position_bias: bool = Field(False, description="Learn a multiplier for each display slot.")
    features: Features = Field(
        (),
        description="Features to fit a coefficient for, such as length,bold. NAME:relative divides"
        " each value by the event's total + 1.",
    )
    tie_model: Literal["half", "davidson"] = Field(
        "half", description="half: a draw is half a win for each side. davidson: model draws."
    )
    max_set_members: int | None = Field(
        None,
        ge=0,
        le=2**62,
        description="Convert a board to the pairwise likelihood once its distinct sets have more"
        f" members than this, or none.  [default: {SERVICE_MAX_SET_MEMBERS} in run, else none]",
    )
    solver: Literal["accelerated", "power", "rc", "lsr", "message-passing"] = Field(
        "accelerated",
        description="The non-default solvers are the paper's: slower, and imply estimator asr.",
    )

    @property
    def is_dynamic(self) -> bool:
        """Whether the scores come from the forecast model, and not from a fit of the counts."""
        return self.half_life == "auto"

    @property
    def fixed_half_life(self) -> float | None:
        """The half-life of the stored counts in seconds, or None if they do not decay."""
        return None if self.half_life == "auto" else self.half_life

    @property
    def requires_sets(self) -> bool:
        """Whether the estimate is defined on sets, so that a long ranking must be expanded."""
        return bool(self.set_prior) or self.solver != "accelerated"

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The entries of `features`, without the suffix ":relative"."""
        return tuple(entry.removesuffix(_RELATIVE_SUFFIX) for entry in self.features)

    @property
    def relative_features(self) -> tuple[bool, ...]:
        """Whether each entry of `features` has the suffix ":relative"."""
        return tuple(entry.endswith(_RELATIVE_SUFFIX) for entry in self.features)

    @property
    def supports_terms(self) -> bool:
        """Whether the estimate is defined with features, teams and Davidson draws."""
        return self.estimator == "asr-mle" and not self.set_prior

    @property
    def supports_pairwise(self) -> bool:
        """Whether the pairwise likelihood estimates the same scores under these options."""
        return self.estimator == "asr-mle" and not self.set_prior

    @model_validator(mode="before")
    @classmethod
    def _imply_estimator(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("solver", "accelerated") != "accelerated":
            return {"estimator": "asr", **values}
        return values

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        if self.set_prior and self.half_life:
            raise ValueError("set_prior cannot be used with half_life: its wins would never decay")
        if self.margin and not self.is_dynamic:
            raise ValueError('margin needs half_life "auto", which calibrates the margins')
        if self.is_dynamic and (self.estimator != "asr-mle" or not self.prior):
            raise ValueError(
                'half_life "auto" needs estimator "asr-mle", the default solver and a prior above 0'
            )
        terms = (
            (bool(self.features), "features"),
            (self.tie_model != "half", f'tie_model "{self.tie_model}"'),
        )
        if self.solver != "accelerated":
            for is_requested, option in (
                *terms,
                (self.estimator != "asr", f'estimator "{self.estimator}"'),
                (self.position_bias, "position_bias"),
                (self.prior == "auto", 'prior "auto"'),
            ):
                if is_requested:
                    raise ValueError(
                        f'solver "{self.solver}" computes only the paper\'s "asr" estimate, with a'
                        f' fixed prior: {option} needs the default solver, "accelerated"'
                    )
        for is_requested, option in terms:
            if is_requested and not self.supports_terms:
                raise ValueError(
                    f'{option} needs estimator "asr-mle" and set_prior 0: "asr" and set_prior are'
                    " defined on sets of items only"
                )
        if self.max_set_members is not None and not self.supports_pairwise:
            raise ValueError(
                'max_set_members needs estimator "asr-mle" and set_prior 0: "asr" and set_prior'
                " are defined on whole sets"
            )
        if self.position_bias and self.estimator != "asr-mle":
            raise ValueError('position_bias needs estimator "asr-mle"')
        return self


class StoreOptions(OptionGroup):
    """Limits that all boards share."""

    dedupe_window: int = Field(
        1_000_000, ge=1, le=2**30, description="Number of recent event ids kept for deduplication."
    )
    max_boards: int = Field(100_000, ge=1, description="Reject events that would add more boards.")
    max_items: int = Field(
        50_000_000, ge=2, le=2**30, description="Reject events that would add more items in total."
    )
