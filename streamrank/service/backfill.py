"""Counts the files of `--backfill` into new boards.

Nothing is saved until all of them are counted: the leader's first transaction then commits the
counts as the first checkpoint copy. So a backfill that is interrupted starts again from zero.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass

from streamrank.boards import LocalBoardSet
from streamrank.boards.hidden_marks import HiddenMarks
from streamrank.common.background_task import BackgroundTask
from streamrank.common.errors import EventError, OptionError, StreamrankError
from streamrank.config.read_options import ReadRequirements
from streamrank.config.settings import Settings
from streamrank.files.sources import InputReader
from streamrank.pipeline.task import LocalTask
from streamrank.service.memory import MemoryBound
from streamrank.service.tasks import create_boards, create_task

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_CANCEL_TIMEOUT_SECONDS = 2.0  # for the reader to remove its temporary files
_LOG_INTERVAL_SECONDS = 10.0


@dataclass
class Backfill:
    settings: Settings
    weights: bool
    marks: HiddenMarks
    memory: MemoryBound

    def build_task(self, should_stop: Callable[[], bool]) -> LocalTask | None:
        """Return a task that has counted the files, or None once `should_stop()` is true.

        The files are read on another thread, because one read can take minutes.
        """
        settings, path = self.settings, self.settings.service.backfill or ""
        skip_invalid = {"skip_invalid": settings.service.backfill_skip_invalid}
        reader = InputReader(path, settings.get_file_options().model_copy(update=skip_invalid))
        if reader.paths == ["-"] or not all(map(os.path.isfile, reader.paths)):
            raise OptionError(
                f"--backfill {path} is not a regular file, so a restart cannot read it"
            )
        log.info("counting the backfill %s", path)
        boards, cancelled = create_boards(settings, self.marks), threading.Event()
        job = BackgroundTask("backfill")
        job.start_job(lambda: self._count_files(reader, boards, cancelled))
        try:
            while not job.is_done(_POLL_SECONDS):
                if should_stop():
                    log.info("the backfill is incomplete, and restarts at the next start")
                    return None
                if self.memory.get_limit_excess() > 0:
                    raise StreamrankError(
                        f"--backfill {path} needs more than max_memory, "
                        f"{self.memory.limit_bytes >> 20} MiB: raise it. Nothing was saved"
                    )
        except EventError as error:
            raise StreamrankError(
                f"--backfill: {error}\nNothing was saved. Correct the file, or pass "
                "--backfill-skip-invalid"
            ) from error
        finally:
            cancelled.set()
            wait([job.future], _CANCEL_TIMEOUT_SECONDS)
        return create_task(settings, self.weights, boards)

    def _count_files(
        self, reader: InputReader, boards: LocalBoardSet, cancelled: threading.Event
    ) -> None:
        models = [self.settings.model, *self.settings.boards.values()]
        event_count, next_log_time = 0, time.monotonic() + _LOG_INTERVAL_SECONDS
        with reader:
            for batch in reader.read_batches(time.time(), ReadRequirements.from_models(models)):
                if cancelled.is_set():
                    return
                result = boards.apply_events(batch.events)
                reader.handle_rejections(batch, result.rejections)
                event_count += result.event_count
                if time.monotonic() >= next_log_time:
                    next_log_time += _LOG_INTERVAL_SECONDS
                    log.info("the backfill has counted %d events so far", event_count)
        for note in reader.skipped.format_notes():
            log.warning("backfill: %s", note)
        if not event_count:
            raise StreamrankError(f"--backfill {self.settings.service.backfill} has no valid event")
        log.info("the backfill has counted %d events", event_count)
