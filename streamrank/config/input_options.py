"""Options of an input: its topic and format, a filter, and the mapping from paths to roles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from streamrank.common.errors import OptionError
from streamrank.common.paths import parse_path
from streamrank.config.model_options import OptionGroup, describe_unknown_key

LONG_FORM_ROLES = ("group", "rank", "chosen", "score", "slot", "available", "team")
ROLES = (
    *("winner", "loser", "tie", "first", "second", "first_score", "second_score", "neutral"),
    *("group", "item", "rank", "chosen", "score", "slot", "items", "ranking", "hidden"),
    *("first_wins", "second_wins", "ties", "status", "available", "slots"),
    *("team", "teams", "ranks", "scores", "features"),
    *("weight", "ts", "board", "id", "retract"),
)
FEATURE_PREFIX = "features."  # followed by a feature's name, this is a role too
_MEMBER_ROLES = ("winner", "loser", "first", "second")  # several columns make a team
_ROLES_BY_KIND = {
    "comparison": ROLES,
    "impression": ("id", "user", "items", "slots", "ts", "board"),
    "click": ("impression", "user", "item", "ts"),
}
GameOutcome = Literal["first", "second", "tie", "skip"]
InputKind = Literal["comparison", "impression", "click"]
RecordFormat = Literal["auto", "json", "connect", "debezium"]


def get_numbered_role(role: str, number: int) -> str:
    """Return the role of a team's or a feature's column `number`, from 1, such as "winner:2"."""
    return role if number == 1 else f"{role}:{number}"


def get_base_role(role: str) -> str:
    return role.partition(":")[0]


class MappingOptions(OptionGroup):
    """The options that files and topics share."""

    columns: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # by role; () for none
    where: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # accepted values, by path
    outcomes: dict[str, GameOutcome] = Field(default_factory=dict)  # by the winner column's text
    winner_is: Literal["name", "side"] | None = None

    @field_validator("columns", mode="before")
    @classmethod
    def _parse_columns(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        columns = {}
        if isinstance(nested := value.get("features"), dict):  # TOML nests a key that has dots
            value = {role: names for role, names in value.items() if role != "features"}
            value |= {FEATURE_PREFIX + name: names for name, names in nested.items()}
        for role, names in value.items():
            name_list = names if isinstance(names, list | tuple) else [names]
            columns[role] = tuple(str(name) for name in name_list if name not in (None, ""))
            if str(role).startswith(FEATURE_PREFIX):
                if len(columns[role]) > 2:
                    raise ValueError(f"{role} takes one column, or one for each of two sides")
            elif len(columns[role]) > 1 and role not in ("group", *_MEMBER_ROLES):
                raise ValueError(
                    f"only group can have several columns, not {role}, apart from the members of "
                    f"a team: {', '.join(_MEMBER_ROLES)}"
                )
        return columns

    @field_validator("where", mode="before")
    @classmethod
    def _parse_where(cls, value: Any) -> Any:
        return dict(_flatten_conditions(value)) if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        roles = self.get_roles()
        for role in self.columns.keys() - roles:
            if role.startswith(FEATURE_PREFIX) and "features" in roles:
                continue
            message = describe_unknown_key(role, roles, "role")
            raise ValueError(f"columns: {message} The roles are {', '.join(roles)}")
        return self

    def get_roles(self) -> Sequence[str]:
        return ROLES


class InputOptions(MappingOptions):
    """One `[[inputs]]` table."""

    topic: str | None = None  # None if the input is a file
    kind: InputKind = "comparison"
    format: RecordFormat = "auto"
    features: tuple[str, ...] = ()  # the features to read; `Settings` adds those of the models

    @property
    def is_mapped(self) -> bool:
        has_mapping = self.columns or self.where or self.outcomes or self.winner_is
        return self.kind != "comparison" or bool(has_mapping)

    def get_roles(self) -> Sequence[str]:
        return _ROLES_BY_KIND[self.kind]

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        for text in (*self.where, *(name for names in self.columns.values() for name in names)):
            parse_path(text)
        if self.format == "debezium" and self.kind != "comparison":
            raise ValueError(f'format "debezium" needs kind "comparison", not "{self.kind}"')
        return self


_SHORTHAND_KEYS = (*MappingOptions.model_fields, "format")
INPUT_KEYS = ("inputs", *_SHORTHAND_KEYS)  # the top-level keys that `build_inputs` reads


def build_inputs(values: Mapping[str, Any], errors: list[str]) -> tuple[InputOptions, ...]:
    """Build the inputs from `[[inputs]]` or from the shorthand. Append problems to `errors`."""
    topic, file = (None if (v := values.get(key)) == "none" else v for key in ("topic", "input"))
    shorthand = {key: values[key] for key in _SHORTHAND_KEYS if key in values}
    tables = values.get("inputs", [shorthand])
    if not (isinstance(tables, list) and tables and all(isinstance(t, dict) for t in tables)):
        errors.append("write each input in its own table, [[inputs]]")
        return ()
    if shorthand and "inputs" in values:
        errors.append(f"with [[inputs]], set {' and '.join(shorthand)} in each input's table")
    inputs = []
    for number, table in enumerate(tables, 1):
        input_topic = (
            None if file else table.get("topic", topic if isinstance(topic, str) else None)
        )
        try:
            inputs.append(InputOptions.from_values(**table | {"topic": input_topic}))
        except OptionError as error:
            errors.append(f"input {number}: {error}" if "inputs" in values else str(error))
    if len(inputs) == len(tables) and "inputs" in values:
        errors += _find_conflicts(inputs, None if file else topic)
    return tuple(inputs)


def _find_conflicts(inputs: Sequence[InputOptions], topic: str | None) -> Iterator[str]:
    topics, kinds = {options.topic for options in inputs}, {options.kind for options in inputs}
    if None in topics and len(topics) > 1:
        yield "an input has no topic: set topic in its table"
    if topic and topic not in topics:
        yield f"topic is {topic!r}, but no [[inputs]] table reads it: add a table for it"
    if ("click" in kinds) != ("impression" in kinds):
        yield 'the join needs an input of kind "impression" and one of kind "click"'
    for name in topics:
        if len({options.format for options in inputs if options.topic == name}) > 1:
            yield f"the inputs of {name or 'the file'} must have the same format"
    for number, options in enumerate(inputs, 1):
        if options in inputs[: number - 1]:
            yield f"input {number} repeats an earlier input, so its records would count twice"


def _flatten_conditions(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each path with its values as text. TOML nests a key that has dots."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_conditions(value, f"{prefix}{key}.")
            continue
        values = value if isinstance(value, list | tuple) else [value]
        if not values or any(isinstance(v, list | dict) for v in values):
            raise ValueError(f"{prefix}{key} needs a value, or a non-empty list of values")
        texts = (
            str(v).lower() if isinstance(v, bool) else "" if v is None else str(v) for v in values
        )
        yield f"{prefix}{key}", tuple(texts)
