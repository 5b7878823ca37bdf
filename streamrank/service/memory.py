"""The bound on the process's memory."""

import logging
import time
from collections.abc import Callable

import psutil

from streamrank.common.process import release_memory
from streamrank.service.cgroup import read_memory_limit

log = logging.getLogger(__name__)

# Fractions of the available memory: for resident bytes by default, and for a step's estimated peak.
# The rest is for what no estimate covers, such as fetch buffers and HTTP responses.
_DEFAULT_SHARE, _PEAK_SHARE = 0.75, 0.9
_CHECK_INTERVAL_SECONDS, _RELEASE_INTERVAL_SECONDS = 0.05, 10.0
_LOG_INTERVAL_SECONDS = 5.0  # near the limit, each checkpoint pauses reading briefly


class MemoryBound:
    """Decides when reading pauses. Input that is not counted stays in its topic or file."""

    def __init__(self, limit: int | None, get_worker_bytes: Callable[[], int]) -> None:
        available = get_available_memory()
        self.limit_bytes = limit or int(available * _DEFAULT_SHARE)
        self._peak_limit = min(limit or available, int(available * _PEAK_SHARE))
        self._get_worker_bytes = get_worker_bytes
        self._process = psutil.Process()
        self._next_check_time = self._next_release_time = self._next_log_time = 0.0
        self._is_reached = self._is_pause_logged = False

    def get_free_bytes(self) -> int:
        """Return the number of bytes that the next step may allocate at its peak."""
        return self._peak_limit - self._get_resident_bytes()

    def get_limit_excess(self) -> int:
        """Return the resident bytes above the limit, after releasing unused memory if any are."""
        if self._get_resident_bytes() > self.limit_bytes:
            release_memory()
        return self._get_resident_bytes() - self.limit_bytes

    def is_reached(self, required_bytes: int = 0) -> bool:
        """Return whether reading must pause, given that the next step needs `required_bytes`."""
        if (now := time.monotonic()) >= self._next_check_time or required_bytes:
            self._next_check_time = now + _CHECK_INTERVAL_SECONDS
            threshold = min(self.limit_bytes, self._peak_limit - required_bytes)
            resident = self._get_resident_bytes()
            if resident >= threshold and now >= self._next_release_time:
                release_memory()
                self._next_release_time = now + _RELEASE_INTERVAL_SECONDS
                resident = self._get_resident_bytes()
            self._is_reached = resident >= threshold
            if self._is_reached != self._is_pause_logged and now >= self._next_log_time:
                self._is_pause_logged = self._is_reached
                self._next_log_time = now + _LOG_INTERVAL_SECONDS
                if self._is_reached:
                    self._log_pause(resident, required_bytes)
                else:
                    log.info("memory use is below max_memory again; reading resumes")
        return self._is_reached

    def _log_pause(self, resident: int, required_bytes: int) -> None:
        cause = f"max_memory is {self.limit_bytes >> 20} MiB"
        if resident < self.limit_bytes:
            cause = (
                f"counting the next record and saving the counts may take {required_bytes >> 20} "
                f"MiB more, past the limit of {self._peak_limit >> 20} MiB"
            )
        log.error(
            "reading is paused: %d MiB are in use, and %s. No event is dropped; restart with more "
            "memory or a higher --max-memory before the input expires",
            resident >> 20,
            cause,
        )

    def _get_resident_bytes(self) -> int:
        return max(int(self._process.memory_info().rss), self._get_worker_bytes())


def get_available_memory() -> int:
    """Return the machine's memory in bytes, or the cgroup limit if that is smaller."""
    total = int(psutil.virtual_memory().total)
    return min(total, read_memory_limit() or total)
