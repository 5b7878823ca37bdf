"""Reads unvalidated option values from a TOML file and from STREAMRANK_* variables."""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from streamrank.common.errors import OptionError
from streamrank.common.text import find_closest_name

PREFIX = "STREAMRANK_"

# Kubernetes sets these in every pod, for each service whose name starts with "streamrank".
_K8S_NAME = re.compile(r"(.*_)?(service_host|service_port(_.+)?|port(_\d+_(tcp|udp|sctp)(_.+)?)?)")


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the keys and tables of the TOML file at `path`."""
    try:
        content = path.read_bytes()
        return tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise OptionError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptionError(f"{path} is not valid TOML: {error}") from None


def read_variables(
    environment: Mapping[str, str], keys: Collection[str], tables: Collection[str]
) -> dict[str, Any]:
    """Return the options set in `environment`. STREAMRANK_TABLE_KEY is one entry of a table.

    Other programs share the prefix, so an unknown name is an error only if it resembles an option.
    """
    values: dict[str, Any] = {}
    for name, value in environment.items():
        if not name.startswith(PREFIX) or not value:
            continue
        key = name.removeprefix(PREFIX).lower()
        if key in keys:
            values[key] = value
        elif _K8S_NAME.fullmatch(key):
            continue
        elif table := next((table for table in tables if key.startswith(f"{table}_")), None):
            values.setdefault(table, {})[key.removeprefix(table).lstrip("_")] = value
        elif key in tables:
            raise OptionError(f"{name} names a table: set each entry as {name}_<KEY>")
        elif closest := find_closest_name(key, keys, cutoff=0.75):
            raise OptionError(f"unknown variable {name}; did you mean {PREFIX}{closest.upper()}?")
    return values
