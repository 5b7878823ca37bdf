"""The saved state: one uncompressed .npz file, replaced atomically, with the previous one kept."""

import fcntl
import logging
import os
import threading
from pathlib import Path

from streamrank.formats.checkpoint import (
    CheckpointError,
    DamagedCheckpointError,
    read_state,
    write_state,
)
from streamrank.state import State

log = logging.getLogger(__name__)

_LATEST_NAME, _PREVIOUS_NAME = "checkpoint.npz", "checkpoint.previous.npz"


def read_latest_checkpoint(directory: Path) -> State | None:
    """Return the newest intact checkpoint, or None if there is none. Takes no lock."""
    return _read_with_fallback(directory)[0]


def _read_with_fallback(directory: Path) -> tuple[State | None, bool]:
    """Return the newest intact checkpoint, and whether a damaged one was skipped."""
    errors = []
    for path in (directory / _LATEST_NAME, directory / _PREVIOUS_NAME):
        try:
            with path.open("rb") as file:
                state = read_state(file, str(path))
        except DamagedCheckpointError as error:
            errors.append(str(error))
        except (FileNotFoundError, NotADirectoryError):
            continue  # never written, or just renamed by a running service
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        else:
            if errors:
                log.warning("%s; using %s", errors[0], path)
            return state, bool(errors)
    if errors:
        raise DamagedCheckpointError(
            f"{'; '.join(errors)}. Restore the state directory, or empty it to read the input again"
        )
    return None, False


class CheckpointDirectory:
    """A state directory, locked by one process from construction until `close`."""

    def __init__(self, directory: Path) -> None:
        self.latest, self.previous = directory / _LATEST_NAME, directory / _PREVIOUS_NAME
        self._directory = directory
        self._is_latest_damaged = False
        self._mutex = threading.Lock()  # a save may outlast the loop that started it
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._lock_file = (directory / "lock").open("w")
        except OSError as error:
            raise CheckpointError(f"cannot keep state in {directory}: {error.strerror}") from error
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            raise CheckpointError(
                f"another process is using {directory}: give each instance its own --state-dir"
            ) from None

    def load_state(self) -> State | None:
        """Return the newest intact checkpoint, or None if none was ever written."""
        with self._mutex:
            state, self._is_latest_damaged = _read_with_fallback(self._directory)
            return state

    def save_state(self, state: State) -> int:
        """Write `state` durably, and return its size in bytes. A crash leaves an intact file."""
        partial_path = self._directory / "checkpoint.partial"
        with self._mutex:
            try:
                with partial_path.open("wb") as file:
                    write_state(file, state)
                    file.flush()
                    os.fsync(file.fileno())
                if not self._is_latest_damaged and self.latest.exists():
                    self.latest.replace(self.previous)
                partial_path.replace(self.latest)
                self._is_latest_damaged = False
                descriptor = os.open(self._directory, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
                return self.latest.stat().st_size
            except OSError as error:
                partial_path.unlink(missing_ok=True)
                raise CheckpointError(f"cannot write {self.latest}: {error.strerror}") from error

    def close(self) -> None:
        with self._mutex:
            self._lock_file.close()
