"""Paces and logs the retries of a step while the schema registry is unavailable."""

import logging
import time

from streamrank.common.errors import RegistryUnavailableError

log = logging.getLogger(__name__)

_RETRY_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 0.25, 60.0


class DecoderPause:
    def __init__(self) -> None:
        self.is_paused = False
        self._retry_time = self._next_log_time = 0.0  # on the monotonic clock

    @property
    def is_waiting(self) -> bool:
        """Whether the next retry is not due yet."""
        return self.is_paused and time.monotonic() < self._retry_time

    def record_failure(self, error: RegistryUnavailableError) -> None:
        now = time.monotonic()
        if not self.is_paused or now >= self._next_log_time:
            log.error("reading is paused, and no record is dropped: %s", error)
            self._next_log_time = now + _LOG_INTERVAL_SECONDS
        self.is_paused, self._retry_time = True, now + _RETRY_INTERVAL_SECONDS

    def record_success(self) -> None:
        if self.is_paused:
            log.info("decoding succeeds again; reading resumes")
        self.is_paused = False
