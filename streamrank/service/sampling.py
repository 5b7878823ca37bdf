"""Describes how the service would read sample records, for `streamrank check --sample`."""

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.common.errors import OptionError
from streamrank.common.paths import format_path, list_paths
from streamrank.common.text import format_count, format_value
from streamrank.config.input_options import InputOptions
from streamrank.config.settings import Settings
from streamrank.events import EventBatch, grammar
from streamrank.formats.deserializer import (
    MAX_INVALID_EVENTS,
    DecodedRecords,
    TooManyInvalidEventsError,
)
from streamrank.formats.json_parser import JsonParser
from streamrank.formats.mapped_events import create_deserializer
from streamrank.kafka.client import Connection
from streamrank.kafka.sampling import read_newest_records
from streamrank.schema_registry import create_parser

FindingLevel = Literal["ok", "warning", "error"]

_MAX_LINES_PER_RECORD = 5
_MAX_PATHS = 200
_EXCLUDED = "excluded", "excluded: it matches no `where`, or holds no result"


class Finding(NamedTuple):
    level: FindingLevel
    subject: str
    text: str


class SampleRecord(NamedTuple):
    location: str
    value: bytes
    timestamp: float | None  # epoch seconds


def sample_topic(
    settings: Settings, connection: Connection, topic: str, count: int
) -> Iterator[Finding]:
    """Describe the newest `count` records of `topic`."""
    records = [
        SampleRecord(f"{topic}/{r.partition}@{r.offset}", r.value or b"", r.timestamp / 1000)
        for r in read_newest_records(connection, topic, count)
    ]
    return InputSampler(settings, settings.get_inputs(topic)).describe_records(topic, records)


def sample_file(settings: Settings, path: str, count: int) -> Iterator[Finding]:
    """Describe the last `count` lines of the file at `path`."""
    if path == "-" or not os.path.isfile(path):
        raise OptionError("--sample needs a topic or a regular file")
    with open(path, "rb") as file:
        lines = deque((entry for entry in enumerate(file, 1) if entry[1].strip()), count)
    records = [SampleRecord(f"line {number}", line.strip(), None) for number, line in lines]
    return InputSampler(settings, settings.inputs).describe_records(path, records)


class InputSampler:
    """Decodes the records of one topic as the service does, and counts them on empty boards."""

    def __init__(self, settings: Settings, inputs: Sequence[InputOptions]) -> None:
        self._settings, self._inputs, max_nesting = settings, inputs, settings.task.max_nesting
        parser = create_parser(settings, inputs[0].format)
        self._deserializer = create_deserializer(inputs, max_nesting, parser)
        self._parser = parser or JsonParser(max_nesting)

    def describe_records(self, name: str, records: Sequence[SampleRecord]) -> Iterator[Finding]:
        """Yield findings for each record, then the paths if they may help, then a summary."""
        settings, counts = self._settings, Counter[str]()
        boards = LocalBoardSet(settings.model, settings.boards, settings.store)
        for record in records:
            lines = list(self._describe_record(record, boards)) or [_EXCLUDED]
            counts.update({outcome for outcome, _ in lines})
            for outcome, text in lines[:_MAX_LINES_PER_RECORD]:
                level: FindingLevel = "warning" if outcome == "invalid" else "ok"
                yield Finding(level, "record", f"{record.location}: {text}")
            if (omitted := len(lines) - _MAX_LINES_PER_RECORD) > 0:
                yield Finding("ok", "record", f"{record.location}: and {omitted:,} more")
        unseen = sorted({options.kind for options in self._inputs} - counts.keys())
        is_unreadable = counts["invalid"] > 0 and counts.keys() <= {"invalid", "excluded"}
        if unseen or not any(options.is_mapped for options in self._inputs):
            yield from self._describe_paths(records)
        summary = f"{format_count(len(records), 'record')} of {name}"
        summary += "".join(f"; {outcome}: {count:,}" for outcome, count in sorted(counts.items()))
        summary += f"; no {' or '.join(unseen)} was read" if unseen else ""
        level = "error" if is_unreadable else "warning" if unseen or counts["invalid"] else "ok"
        yield Finding(level, "sample", summary)

    def _find_limit_violation(self, value: bytes) -> str | None:
        if len(value) > self._settings.task.max_record_bytes:
            return f"the record has {len(value):,} bytes, over max_record_bytes"
        return self._deserializer.find_limit_violation(value)

    def _describe_record(
        self, record: SampleRecord, boards: LocalBoardSet
    ) -> Iterator[tuple[str, str]]:
        """Yield the input kind or "invalid", and a description, for each row of `record`."""
        if violation := self._find_limit_violation(record.value):
            yield "invalid", f"invalid (limit): {violation}"
            return
        now, timestamp = time.time(), record.timestamp or 0
        time_caps = np.array([timestamp if 0 < timestamp < now else now])
        try:
            decoded = self._deserializer.decode_values(
                [record.value], time_caps, record.timestamp is not None, MAX_INVALID_EVENTS
            )
        except TooManyInvalidEventsError as error:
            yield "invalid", f"invalid (limit): {error}"
            return
        events = decoded.events
        rejections = {r.index: r for r in boards.apply_events(events).rejections} if events else {}
        for rejection in rejections.values():
            yield "invalid", f"invalid ({rejection.reason}): {rejection.message}"
        for index in sorted(set(range(len(events))) - rejections.keys()):
            yield "comparison", _describe_event(events, index)
        yield from _describe_join_rows(decoded)

    def _describe_paths(self, records: Sequence[SampleRecord]) -> Iterator[Finding]:
        values = [r.value for r in records if not self._find_limit_violation(r.value)]
        examples: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for row in self._parser.parse_values(values, [()]).columns[()] if values else ():
            for path, value in list_paths(row):
                examples[format_path(path)][format_value(value)[:40]] = None
        for name, texts in list(examples.items())[:_MAX_PATHS]:
            yield Finding("ok", "path", f"{name} = {', '.join([*texts][:3])}")


def _describe_event(events: EventBatch, index: int) -> str:
    """Format an event as its ranks, best first, followed by its optional fields."""
    header = events.event_headers[index]
    participants = events.participants[header["first_participant"] :][: header["size"]]
    names = events.tokens.decode_strings(participants["token"].astype(np.int64))
    ranks = defaultdict(list)
    for name, rank in zip(names[:20], participants["rank"].tolist(), strict=False):
        ranks[rank].append(repr(name))
    groups = ((" = " if r < header["rank_count"] else ", ").join(g) for r, g in ranks.items())
    prefixes = {grammar.NO_CHOICE: "no choice among ", grammar.HIDE: "hide ", grammar.SHOW: "show "}
    text = "retract " * bool(header["retract"]) + prefixes.get(header["shape"], "")
    text += " > ".join(groups) + ", …" * (len(names) > 20)
    fields: dict[str, Any] = {
        name: events.tokens.decode_strings(np.array([header[name]]))[0]
        for name in ("id", "board")
        if header[name] >= 0
    }
    if events.weights[index] != 1:
        fields["weight"] = float(events.weights[index])
    return f"{text} {_format_fields(events.times[index], **fields)}"


def _describe_join_rows(decoded: DecodedRecords) -> Iterator[tuple[str, str]]:
    if shown := decoded.impressions:
        columns = shown.times, shown.ids, shown.users, shown.boards, shown.items, shown.slots
        for seconds, key, user, board, items, slots in zip(*columns, strict=True):
            fields = {"id": key, "user": user, "board": board, "items": items, "slots": slots}
            yield "impression", f"impression {_format_fields(seconds, **fields)}"
    if clicks := decoded.clicks:
        rows = zip(clicks.times, clicks.impressions, clicks.users, clicks.items, strict=True)
        for seconds, key, user, item in rows:
            yield "click", f"click {_format_fields(seconds, impression=key, user=user, item=item)}"


def _format_fields(seconds: float, **fields: Any) -> str:
    texts = [f"{name}={format_value(value)}" for name, value in fields.items() if value is not None]
    timestamp = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    return " ".join([*texts, f"ts={timestamp}"])
