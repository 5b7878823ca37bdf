"""Runs a function on a daemon thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait


class BackgroundTask:
    """Runs one job at a time. Unlike an executor's, its thread never delays the process's exit."""

    def __init__(self, thread_name: str) -> None:
        self._thread_name = thread_name
        self.future: Future[None] = Future()
        self.future.set_result(None)

    def start_job(self, job: Callable[[], None]) -> None:
        future = self.future = Future()

        def run_job() -> None:
            try:
                job()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        threading.Thread(target=run_job, name=self._thread_name, daemon=True).start()

    def is_done(self, timeout: float | None = 0.0) -> bool:
        """Return whether the job ends within `timeout` seconds. Raise its error if it failed."""
        if not wait([self.future], timeout).done:
            return False
        self.future.result()
        return True
