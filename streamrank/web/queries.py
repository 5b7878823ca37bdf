"""The parameters of each query route, with their limits."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from streamrank.common.text import find_closest_name
from streamrank.snapshot.prediction import get_members

MAX_ROWS = 1000
MAX_HISTORY_ITEMS = 20

Identifier = Annotated[
    str,
    Field(min_length=1, max_length=1024),
    BeforeValidator(lambda value: str(value) if type(value) is int else value),
]
Offset = Annotated[int, Field(ge=0, le=2**31, description="Number of results to skip.")]
Limit = Annotated[int, Field(ge=1, le=MAX_ROWS, description="Maximum number of results.")]
Team = Annotated[
    list[Identifier],
    Field(min_length=1, max_length=MAX_ROWS),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


def _parse_features(features: object) -> object:
    """Convert the URL form, a list of NAME=VALUE,VALUE,..., to a mapping."""
    if not isinstance(features, list):
        return features
    parsed: dict[str, list[str]] = {}
    for text in features:
        name, _, values = text.rpartition("=") if isinstance(text, str) else ("", "", "")
        if not name:
            raise ValueError(f"expected NAME=VALUE,VALUE,..., not {text!r:.60}")
        if name in parsed:
            raise ValueError(f"{name!r:.60} appears twice")
        parsed[name] = values.split(",")
    return parsed


Features = Annotated[
    dict[Identifier, Annotated[list[FiniteFloat], Field(max_length=MAX_ROWS)]],
    Field(default_factory=dict, max_length=MAX_ROWS),
    Field(description="By name, one value per side. An omitted feature has value 0."),
    BeforeValidator(_parse_features),
]
UrlFeatures = Annotated[
    Features,
    Field(description="NAME=VALUE,VALUE,... with one value per side. Repeat it for each feature."),
    WithJsonSchema({"type": "array", "items": {"type": "string"}}),
]
Displayed = Annotated[bool, Field(description="Apply position multipliers in the order given.")]


class QueryModel(BaseModel, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_names(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Report one unknown name with a hint; `extra="forbid"` would build an error for each."""
        if unknown_names := values.keys() - cls.model_fields.keys():
            name = min(unknown_names)[:40]
            hint = f"this route takes {', '.join(cls.model_fields)}"
            if closest_name := find_closest_name(name, cls.model_fields):
                hint = f"did you mean {closest_name!r}?"
            raise ValueError(f"unknown parameter {name!r}; {hint}")
        return values


class StatusQuery(QueryModel):
    since: float = Field(0, allow_inf_nan=False, description="Omit readings up to this epoch time.")


class BoardsQuery(QueryModel):
    q: str = Field("", max_length=1024, description="Part of a name, ignoring case and accents.")
    offset: Offset = 0
    limit: Limit = 100


class SnapshotQuery(QueryModel):
    board: Identifier = Field("default", description="Board name.")


class RowsQuery(SnapshotQuery):
    anchor: str | None = Field(
        None, max_length=1100, description="ITEM=VALUE: scores and `se` relative to that item."
    )


class TopQuery(RowsQuery):
    offset: Offset = 0
    limit: Limit = 10


class ItemQuery(RowsQuery):
    item: Identifier = Field(description="Item id.")


class HistoryQuery(SnapshotQuery):
    item: list[Identifier] = Field(
        default_factory=list,
        max_length=MAX_HISTORY_ITEMS,
        description="Item ids. Repeat the parameter. The default is the first `limit` ranks.",
    )
    limit: int = Field(10, ge=1, le=MAX_HISTORY_ITEMS, description="Used without `item`.")
    since: float = Field(0, allow_inf_nan=False, description="Omit points up to this epoch time.")


class SearchQuery(RowsQuery):
    q: Identifier = Field(description="Part of an item id, ignoring case and accents.")
    offset: Offset = 0
    limit: Limit = 10


class ChoiceQuery(SnapshotQuery):
    items: list[Identifier | Annotated[list[Identifier], Field(min_length=1)]] = Field(
        min_length=1, max_length=MAX_ROWS, description="The sides: ids, or lists of ids for teams."
    )
    features: Features
    displayed: Displayed = False

    @field_validator("items")
    @classmethod
    def _validate_members(cls, items: list[str | list[str]]) -> list[str | list[str]]:
        _validate_distinct([member for side in items for member in get_members(side)])
        return items


class UrlChoiceQuery(ChoiceQuery):
    items: list[Identifier] = Field(  # type: ignore[assignment]
        min_length=1, max_length=MAX_ROWS, description="Choice set. In a URL, repeat the parameter."
    )
    features: UrlFeatures


class OutcomeQuery(SnapshotQuery):
    first: Team = Field(description="An id, or a team's ids. In a URL, repeat the parameter.")
    second: Team = Field(description="The opponent, in the same form.")
    features: Features
    displayed: Displayed = False

    @model_validator(mode="after")
    def _validate_members(self) -> Self:
        _validate_distinct(self.first + self.second)
        return self


class UrlOutcomeQuery(OutcomeQuery):
    features: UrlFeatures


def _validate_distinct(items: list[str]) -> None:
    if len(items) > MAX_ROWS:
        raise ValueError(f"the sides have {len(items):,} members, over the limit of {MAX_ROWS:,}")
    seen = set()
    for item in items:
        if item in seen:
            raise ValueError(f"{item!r} appears twice")
        seen.add(item)


class CompareQuery(SnapshotQuery):
    a: Identifier = Field(description="Item id.")
    b: Identifier = Field(description="The id of the item whose score is subtracted.")


class SampleQuery(SnapshotQuery):
    candidates: list[Identifier] = Field(
        max_length=MAX_ROWS, description="Item ids. In a URL, repeat the parameter."
    )
    k: Limit = 10
    seed: int | None = Field(None, ge=0, le=2**64 - 1, description="Makes the sample reproducible.")


class SuggestionsQuery(SnapshotQuery):
    limit: int = Field(10, ge=1, le=100, description="Maximum number of pairs.")
    top: int | None = Field(None, ge=1, le=2**31, description="Target only the first `top` ranks.")
