"""Estimates the time span of input files from a sample, since a plain fit reads no dates."""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from streamrank.common.errors import StreamrankError
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.events.grammar import INVALID
from streamrank.files.sources import InputReader

_SAMPLE_BYTES = 32 << 10  # from each end of a text file
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
_MAX_WORKBOOK_BYTES = 256 << 10  # a larger one takes seconds to read again


def estimate_date_span(source: InputReader, requirements: ReadRequirements) -> float:
    """Return a lower bound of the seconds between the oldest and the newest `ts`; 0 if unknown.

    The sample is from the first and the last file: both ends of text, or else the first batch.
    """
    requirements = replace(requirements, timestamps=True, event_order=True)
    options = source.options.model_copy(update={"skip_invalid": True})
    times: list[float] = []
    for path in map(Path, {source.paths[0], source.paths[-1]} if source.is_rereadable else ()):
        with suppress(StreamrankError, OSError):  # such as ambiguous dates, which `fit` ignores
            times += _sample_times(path, options, requirements) if path.is_file() else []
    return max(times, default=0.0) - min(times, default=0.0)


def _sample_times(path: Path, options: FileOptions, requirements: ReadRequirements) -> list[float]:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix.startswith(".xls") and size > _MAX_WORKBOOK_BYTES:
        return []
    if suffix not in _TEXT_SUFFIXES or size <= 2 * _SAMPLE_BYTES:
        return _read_time_range(path, options, requirements)
    with path.open("rb") as file, tempfile.TemporaryDirectory(prefix="streamrank-") as directory:
        head = file.read(_SAMPLE_BYTES).rpartition(b"\n")[0]
        file.seek(-_SAMPLE_BYTES, os.SEEK_END)
        sample = Path(directory, f"sample{suffix}")
        sample.write_bytes(head + b"\n" + file.read().partition(b"\n")[2])
        return _read_time_range(sample, options, requirements)


def _read_time_range(
    path: Path, options: FileOptions, requirements: ReadRequirements
) -> list[float]:
    with InputReader(path, options) as reader:
        for batch in islice(reader.read_batches(time.time(), requirements), 1):
            events = batch.events
            is_dated = events.has_ts & (events.event_headers["shape"] != INVALID)
            if len(times := events.times[is_dated]):
                return [float(times.min()), float(times.max())]
    return []
