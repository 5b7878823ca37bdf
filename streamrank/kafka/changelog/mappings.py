"""Detects that committed input would be replayed with another mapping than it was read with."""

import hashlib
from collections.abc import Mapping, Sequence

import orjson

from streamrank.common.errors import StreamrankError
from streamrank.config.input_options import InputOptions


def compute_mapping_fingerprint(inputs: Sequence[InputOptions], has_registry: bool) -> str:
    """Hash the options that decide how one topic is read. Progress records store the result."""
    tables = [options.model_dump(exclude_defaults=True) for options in inputs]
    for table in tables:
        table["where"] = {path: sorted(values) for path, values in table.get("where", {}).items()}
    reads_frames = has_registry and any(options.format != "json" for options in inputs)
    text = orjson.dumps([tables, reads_frames], option=orjson.OPT_SORT_KEYS)
    return hashlib.blake2b(text, digest_size=8).hexdigest()


def find_changed_topics(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    return [topic for topic in current if recorded.get(topic, current[topic]) != current[topic]]


def validate_mappings(recorded: Mapping[str, str], current: Mapping[str, str]) -> None:
    """Raise StreamrankError if a topic's `recorded` fingerprint differs from its `current` one."""
    if topics := find_changed_topics(recorded, current):
        raise StreamrankError(
            f"input that this instance must replay was read with another mapping of "
            f"{', '.join(topics)} (columns, where, format, kind, outcomes, winner_is, or whether "
            "schema_registry_url is set): use the mapping of the last leader, and change it only "
            "after all instances have stopped cleanly; or raise --generation to count the input "
            "again"
        )
