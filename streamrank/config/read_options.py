"""Options for reading a file, and the data that a command requires from it."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import field_validator

from streamrank.config.input_options import InputOptions, MappingOptions
from streamrank.config.model_options import ModelOptions

OVERALL_BOARD = "overall"
DateForm = Literal["dmy", "mdy", "ymd", "serial", "epoch"]


class FileOptions(MappingOptions):
    """Options for reading a file or a data frame. Recognized layouts need none of them."""

    places_from: Literal[0, 1] | None = None  # with 1, a rank below 1 marks a non-finisher
    bye: str = "bye"  # the name of the placeholder opponent; empty for none
    dates: DateForm | None = None
    decimal: Literal["point", "comma"] | None = None
    encoding: str | None = None
    sheet: str | None = None  # a workbook's sheet name
    dedupe: bool = False
    skip_invalid: bool = False
    overall: bool = False  # also count every event on OVERALL_BOARD
    inputs: tuple[InputOptions, ...] = ()  # configured mappings, for files that have their paths

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is not a text encoding; try cp1252") from None
        return name and codecs.lookup(name).name


@dataclass(frozen=True)
class ReadRequirements:
    """The data that the reader's caller requires. Other columns are not read."""

    timestamps: bool = True
    slots: bool = True  # the order in which items were shown
    event_order: bool = True  # the order of the events; without it, equal rows may be grouped
    slots_required: bool = False
    no_choice: bool = False  # whether a slate of one item is valid
    features: tuple[str, ...] = ()  # the feature names of any model
    required_features: tuple[str, ...] = ()  # those that every model has

    @classmethod
    def from_models(cls, models: Iterable[ModelOptions]) -> Self:
        """Return the requirements of one fit with these `models`."""
        models = list(models)
        features = tuple(dict.fromkeys(name for model in models for name in model.feature_names))
        required = tuple(n for n in features if all(n in model.feature_names for model in models))
        flags = [(model.half_life, model.position_bias, model.no_choice) for model in models]
        half_lives, slots, no_choice = zip(*flags, strict=True)
        is_ordered = any(model.is_dynamic for model in models)
        return cls(
            any(half_lives), any(slots), is_ordered, any(slots), all(no_choice), features, required
        )
