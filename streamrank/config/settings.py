"""Merges and validates the options from a TOML file, environment variables and flags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

from streamrank.common.errors import OptionError
from streamrank.config import model_options
from streamrank.config.cluster_options import ClusterOptions
from streamrank.config.input_options import INPUT_KEYS, InputOptions, build_inputs
from streamrank.config.model_options import ModelOptions, OptionGroup, StoreOptions
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.config.service_options import ServiceOptions
from streamrank.config.sources import PREFIX, read_config_file, read_variables
from streamrank.config.task_options import TaskOptions
from streamrank.config.web_options import WebOptions

GROUPS: dict[str, type[OptionGroup]] = {
    "model": ModelOptions,
    "store": StoreOptions,
    "task": TaskOptions,
    "service": ServiceOptions,
    "web": WebOptions,
    "cluster": ClusterOptions,
}
FIELDS = {key: info for group in GROUPS.values() for key, info in group.model_fields.items()}
TABLES = {key for key, info in FIELDS.items() if get_origin(info.annotation) in (dict, Mapping)}

_SOURCE_KEYS = {"topic", "input"}

GroupT = TypeVar("GroupT", bound=OptionGroup)


@dataclass(frozen=True)
class Settings:
    """All validated options. `boards` holds the model options of boards that override them."""

    model: ModelOptions = field(default_factory=ModelOptions.from_values)
    store: StoreOptions = field(default_factory=StoreOptions.from_values)
    task: TaskOptions = field(default_factory=TaskOptions.from_values)
    # These two groups may contain secrets.
    service: ServiceOptions = field(default_factory=ServiceOptions.from_values, repr=False)
    web: WebOptions = field(default_factory=WebOptions.from_values, repr=False)
    cluster: ClusterOptions = field(default_factory=ClusterOptions.from_values)
    boards: Mapping[str, ModelOptions] = field(default_factory=dict)
    inputs: tuple[InputOptions, ...] = ()  # by default, one unmapped input of `service.topic`

    def __post_init__(self) -> None:
        if not self.inputs:
            object.__setattr__(self, "inputs", (InputOptions(topic=self.service.topic),))
        if features := ReadRequirements.from_models([self.model, *self.boards.values()]).features:
            inputs = (i.model_copy(update={"features": features}) for i in self.inputs)
            object.__setattr__(self, "inputs", tuple(inputs))

    @classmethod
    def from_sources(
        cls, flags: Mapping[str, Any], environment: Mapping[str, str], config: Path | None = None
    ) -> Self:
        """Merge `flags` over `environment` over the `config` file.

        Raises one OptionError that lists every problem.
        """
        file_values = read_config_file(config) if config else {}
        tables = file_values.pop("boards", {})
        errors = [f"{config}: {message}" for message in _find_key_errors(file_values, tables)]
        if errors:
            raise OptionError("\n".join(errors))
        variables = read_variables(environment, FIELDS.keys() - TABLES, TABLES)
        values = _merge_layers(file_values, variables, flags)
        inputs = build_inputs(values, errors)
        if inputs and inputs[0].topic and values.get("topic") in (None, "none"):
            values["topic"] = inputs[0].topic
        if any(options.kind == "impression" for options in inputs):
            for table in (values, *tables.values()):
                if str(table.setdefault("no_choice", True)).lower() in ("false", "0", "no", "off"):
                    errors.append("an impression input needs no_choice, which is set to false")

        groups: dict[str, Any] = {
            name: _build_group(group, values, errors) for name, group in GROUPS.items()
        }
        boards = {
            name: options
            for name, table in (tables.items() if groups["model"] else ())
            if (options := _build_group(ModelOptions, values | table, errors, f"board {name!r}: "))
        }
        if errors:
            raise OptionError("\n".join(errors))
        return cls(**groups, boards=boards, inputs=inputs)

    @property
    def input_topics(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(options.topic for options in self.inputs if options.topic))

    @property
    def has_join(self) -> bool:
        return any(options.kind == "impression" for options in self.inputs)

    def get_inputs(self, topic: str) -> tuple[InputOptions, ...]:
        """Return the inputs that read `topic`. With `--input FILE`, that is all of them."""
        return tuple(options for options in self.inputs if options.topic in (topic, None))

    def get_file_options(self) -> FileOptions:
        """Return the options for reading a file with the inputs' mappings."""
        return FileOptions(inputs=self.inputs)

    def get_required(self, key: Literal["bootstrap_servers", "topic"]) -> str:
        """Return the option `key`, or raise OptionError if it is not set."""
        value: str | None = getattr(self.service, key)
        if not value:
            sources = f"pass --{key.replace('_', '-')}, set {PREFIX}{key.upper()}"
            raise OptionError(f"{key} is not set: {sources}, or put it in the --config file")
        return value

    def validate_for_service(self) -> None:
        """Raise OptionError for model options that only a batch fit supports."""
        board_models = {f" on board {name!r}": model for name, model in self.boards.items()}
        for context, options in {"": self.model, **board_models}.items():
            if options.prior == 0:
                raise OptionError(
                    f"the service cannot run with prior=0{context}: a new item that has only won, "
                    "or only lost, would have no finite score. Set a small prior, such as 0.01"
                )
            if options.solver not in ("accelerated", "power"):
                raise OptionError(
                    f'the service cannot run with solver "{options.solver}"{context}: expected '
                    '"accelerated" or "power". The others are for `streamrank fit` and the library'
                )


def _find_key_errors(file_values: Mapping[str, Any], boards: object) -> list[str]:
    """Return error messages for invalid keys. They omit values, which may be secrets."""
    errors = []
    for key, value in file_values.items():
        if key in INPUT_KEYS:
            continue
        if key in TABLES and not isinstance(value, dict):
            errors.append(f"{key} must be a table, [{key}]")
        elif key not in FIELDS and isinstance(value, dict) and value.keys() & FIELDS.keys():
            hint = "; did you mean [boards.NAME]?" if key == "board" else ""
            errors.append(f"unknown table {key!r}: options go at the top of the file{hint}")
        elif key not in FIELDS:
            errors.append(model_options.describe_unknown_key(key, [*FIELDS, *INPUT_KEYS, "boards"]))
    if not isinstance(boards, dict) or not all(isinstance(t, dict) for t in boards.values()):
        return [*errors, "write each board's options in its own table, [boards.NAME]"]
    for name, table in boards.items():
        for key in sorted(table.keys() - ModelOptions.model_fields.keys()):
            if key in FIELDS:
                message = f"{key!r} cannot differ by board: move it above the first table"
            else:
                message = model_options.describe_unknown_key(key, ModelOptions.model_fields)
            errors.append(f"board {name!r}: {message}")
    return errors


def _merge_layers(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers`, with later ones taking precedence. Tables merge entry by entry."""
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & _SOURCE_KEYS:  # --input overrides a configured topic, and vice versa
            values = {key: value for key, value in values.items() if key not in _SOURCE_KEYS}
        for key, value in layer.items():
            entries = _flatten_table(value) if key in TABLES else value
            is_table = isinstance(entries, dict) and isinstance(values.get(key), dict)
            values[key] = values[key] | entries if is_table else entries
    return values


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested keys with underscores: dots nest in TOML and are invalid in variables."""
    entries: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key.replace(".", "_").replace("-", "_")
        entries |= _flatten_table(value, f"{name}_") if isinstance(value, dict) else {name: value}
    return entries


def _build_group(
    group: type[GroupT], values: Mapping[str, Any], errors: list[str], context: str = ""
) -> GroupT | None:
    """Build `group` from its `values`, or append the error to `errors` and return None."""
    group_values = {key: values[key] for key in group.model_fields if key in values}
    # Neither TOML nor a flag has a null, so "none" lets a board unset an inherited half_life.
    for key, value in group_values.items():
        if value == "none" and type(None) in get_args(FIELDS[key].annotation):
            group_values[key] = None
    try:
        return group.from_values(**group_values)
    except OptionError as error:
        errors.append(f"{context}{error}")
        return None
