"""Wires the service to a growing file or a pipe."""

import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from streamrank.config.settings import Settings
from streamrank.files.sink import FileSink
from streamrank.files.stream_sources import FileSource, PipeSource
from streamrank.service.runner import run_service


def serve_file(settings: Settings, name: str) -> None:
    """Follow a file, or read a pipe ("-" is standard input) to its end."""
    options, path, stop = settings.service, Path(name), threading.Event()
    source: FileSource | PipeSource
    if name == "-" or path.is_fifo() or path.is_char_device():
        source = PipeSource(name, options.state_dir, options.batch_records)
        # A pipe may repeat earlier input, so counts accumulate only with an explicit --state-dir.
        durable = "state_dir" in options.model_fields_set
        settings = replace(settings, service=options.model_copy(update={"exit_at_end": True}))
    else:
        source, durable = FileSource(path, options.state_dir, options.batch_records, stop), True
    with closing(source):
        sink = FileSink(sys.stdout.buffer, options.state_dir / "dead.jsonl")
        run_service(settings, (source, sink), weights=False, durable=durable, stop=stop)
    # Raised after the final checkpoint, because the input may no longer hold the lines read.
    if source.error:
        raise source.error
