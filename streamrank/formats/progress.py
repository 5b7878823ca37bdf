"""The state topic's records: the input that each transaction covered, and checkpoint copies.

`progress/N` is written in transaction N. It lists the input in ingestion order, because duplicate
ids and limits depend on that order, with the read time that capped its event time. `copy/SLOT/N`
is one chunk of a checkpoint. Copies alternate between two slots, so an incomplete copy never
overwrites the last complete one.
"""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import orjson

from streamrank.common.errors import StreamrankError
from streamrank.formats.records import Records

FORMAT = 2
PROGRESS_KEY_PREFIX = b"progress/"

# By partition number, as a string: a next offset, and the leader epoch in which it was read.
EpochOffsets = dict[str, tuple[int, int]]
MarkChange = tuple[str, str, float, bool]  # board, item, event time, and whether it is hidden


class OffsetRun(NamedTuple):
    """Consecutive input of one partition, up to `next_offset`.

    It is serialized as an array in field order, with `topic` as an index into the record's
    `topics`, and without trailing defaults. Format 1 has only the first two fields.
    """

    partition: int
    next_offset: int
    read_time: float | None = None  # see `Records.read_time`
    is_capped: bool = False  # whether any record's timestamp reaches `read_time`
    leader_epoch: int = -1
    topic: str = ""
    is_active: bool | None = None  # set for a marker; see `Records.is_active`
    rejected_offsets: tuple[int, ...] = ()  # see `Records.rejected_offsets`


class StartCutoff(NamedTuple):
    """The records of one partition that are skipped, decided when its topic was first read.

    `start_at` skips those before both `end_offset` and `time_ms`. `skipped_bounds` holds the start
    and stop of each offset range whose records `replay-dead` copied from others that are read.
    """

    topic: str
    partition: int
    end_offset: int  # at the time when the topic was first read
    time_ms: int
    skipped_bounds: Sequence[int] = ()


def create_run(records: Records) -> OffsetRun:
    read_time, timestamps = records.read_time, records.timestamps
    is_capped = read_time is not None and (
        timestamps is None or not timestamps.max(initial=0.0) < read_time
    )
    fields = records.partition, records.next_offset, read_time, is_capped, records.leader_epoch
    return OffsetRun(*fields, records.topic, records.is_active, records.rejected_offsets or ())


def merge_runs(first: OffsetRun, second: OffsetRun) -> OffsetRun | None:
    """Return one run whose replay equals that of two consecutive runs, or None if none exists."""
    if (first.partition, first.leader_epoch) != (second.partition, second.leader_epoch):
        return None
    if first.topic != second.topic or (first.is_active, second.is_active) != (None, None):
        return None
    if first.rejected_offsets or second.rejected_offsets:
        return None
    if first.read_time == second.read_time:
        return second._replace(is_capped=first.is_capped or second.is_capped)
    if first.read_time is None or second.read_time is None:
        return None
    return second if not first.is_capped and first.read_time < second.read_time else None


@dataclass(frozen=True)
class ChangelogPosition:
    """A position in the state topic: all transactions of one history up to a sequence number."""

    history: str
    sequence: int
    position: int  # an offset of the state topic, at or before the next transaction's records

    def to_dict(self) -> dict[str, Any]:
        return {"history": self.history, "round": self.sequence, "position": self.position}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["history"], fields["round"], fields["position"])


@dataclass(frozen=True)
class CheckpointLocation:
    """The location of the last complete checkpoint copy. A replay from it needs nothing earlier."""

    slot: int
    chunk_count: int
    sequence: int
    position: int
    time: float  # epoch seconds

    def format_chunk_key(self, chunk_index: int) -> bytes:
        return b"copy/%d/%d" % (self.slot, chunk_index)


# The serialized key of each field, in field order.
_COPY_KEYS = ("slot", "chunks", "round", "position", "time")
_PROGRESS_KEYS = (
    *("history", "generation", "group", "input_ids", "round", "last_input", "oldest", "version"),
    *("offsets", "runs", "copy", "leader_epochs", "has_stale_keys", "hidden_marks", "mappings"),
)


@dataclass(frozen=True)
class ProgressRecord:
    """The record that commits one transaction. `_PROGRESS_KEYS` lists its serialized keys."""

    history: str
    generation: int
    group: str
    input_ids: dict[str, str]  # Kafka's id of each input topic, which changes if it is re-created
    sequence: int
    last_input_sequence: int  # the sequence number of the latest transaction that covered new input
    oldest_sequence: int  # the progress records with lower sequence numbers have been deleted
    version: int
    offsets: dict[str, dict[str, int]]
    runs: list[OffsetRun]
    copy: CheckpointLocation
    leader_epochs: dict[str, EpochOffsets]  # by topic
    has_stale_keys: bool  # the output topics may still hold keys of an earlier generation
    hidden_marks: list[MarkChange]  # for the next generation, since the input may have expired
    mappings: dict[str, str] = field(default_factory=dict)  # each topic's mapping fingerprint

    def encode(self) -> tuple[bytes, bytes]:
        """Return the record's key and value."""
        fields = {"format": FORMAT, **dict(zip(_PROGRESS_KEYS, vars(self).values(), strict=True))}
        fields["copy"] = dict(zip(_COPY_KEYS, vars(self.copy).values(), strict=True))
        topic_indices: dict[str, int] = {}
        fields["runs"] = [
            _encode_run(run, topic_indices.setdefault(run.topic, len(topic_indices)))
            for run in self.runs
        ]
        fields["topics"] = list(topic_indices)
        return format_progress_key(self.sequence), orjson.dumps(fields, default=tuple)


def _encode_run(run: OffsetRun, topic_index: int) -> tuple[Any, ...]:
    if run.rejected_offsets:
        deltas = np.diff(run.rejected_offsets, prepend=0).astype("<i8").tobytes()
        return *run[:5], topic_index, None, base64.b64encode(zlib.compress(deltas)).decode()
    if run.is_active is not None:
        return *run[:5], topic_index, run.is_active
    return (*run[:5], topic_index) if topic_index else run[:5]


def _decode_run(fields: list[Any], topics: list[str]) -> OffsetRun:
    run = OffsetRun(*fields[:7])
    if len(fields) > 7:
        deltas = np.frombuffer(zlib.decompress(base64.b64decode(fields[7])), "<i8")
        run = run._replace(rejected_offsets=tuple(deltas.cumsum().tolist()))
    return run._replace(topic=topics[fields[5] if len(fields) > 5 else 0])


def read_input_identity(
    fields: Mapping[str, Any],
) -> tuple[dict[str, str], dict[str, EpochOffsets]]:
    """Return the topic ids and the leader epochs of a progress record or a checkpoint, by topic."""
    if "input_id" not in fields:
        return fields.get("input_ids", {}), fields.get("leader_epochs", {})
    topics = fields["offsets"]  # the layout of format 1, which has one topic
    epochs = fields.get("leader_epochs", {})
    return dict.fromkeys(topics, fields["input_id"]), dict.fromkeys(topics, epochs)


def format_progress_key(sequence_number: int) -> bytes:
    return b"%b%d" % (PROGRESS_KEY_PREFIX, sequence_number)


def decode_progress(value: bytes, topic: str) -> ProgressRecord:
    try:
        fields = orjson.loads(value)
        if fields["format"] not in range(1, FORMAT + 1):
            raise StreamrankError(
                f"{topic} is in format {fields['format']!r}, and this release reads formats 1 to "
                f"{FORMAT}: run the release that wrote it"
            )
        fields["input_ids"], fields["leader_epochs"] = read_input_identity(fields)
        fields.setdefault("hidden_marks", [])
        fields.setdefault("mappings", {})
        fields.setdefault("has_stale_keys", fields["generation"] > 1)
        topics = fields.get("topics") or list(fields["offsets"])
        fields["runs"] = [_decode_run(run, topics) for run in fields["runs"]]
        fields["copy"] = CheckpointLocation(*(fields["copy"][key] for key in _COPY_KEYS))
        return ProgressRecord(*(fields[key] for key in _PROGRESS_KEYS))
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise StreamrankError(
            f"{topic} holds a progress record that streamrank did not write ({error!r}): "
            "set a different --state-topic"
        ) from None
