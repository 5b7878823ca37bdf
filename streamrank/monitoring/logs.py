"""The service's log on standard error: plain text, or one JSON object per line."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from streamrank.common.errors import StreamrankError

log = logging.getLogger(__name__)

_REPEAT_INTERVAL_SECONDS = 30.0


class _TextFormatter(logging.Formatter):
    """Escapes control characters, so quoted events cannot inject escape sequences or lines."""

    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record)} {record.levelname} {record.name}: {record.getMessage()}"
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n    ".join(map(_escape_unprintable, [line, *trace]))


def _escape_unprintable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {
            "time": timestamp.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)  # ASCII only, so it contains no terminal control characters


class _RateLimitFilter(logging.Filter):
    """Limits each log statement of the Kafka client, which repeats rapidly during an outage."""

    def __init__(self) -> None:
        super().__init__()
        self._last_log_times: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("kafka."):
            return True
        if record.name == "kafka.net.selector" and record.levelno < logging.ERROR:
            return False  # these warnings report only CPU contention
        source = record.pathname, record.lineno
        if 0 <= record.created - self._last_log_times.get(source, 0) < _REPEAT_INTERVAL_SECONDS:
            return False
        self._last_log_times[source] = record.created
        return True


@contextmanager
def configure_logging(log_format: str, level: str) -> Iterator[None]:
    """Log streamrank at `level`, and libraries at WARNING or above, since they may log secrets.

    With `log_format` "json", an error that ends the block is logged, and the exit status is 1.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    handler.addFilter(_RateLimitFilter())
    package_logger, root = logging.getLogger("streamrank"), logging.getLogger()
    levels = package_logger.level, root.level
    package_logger.setLevel(level.upper())
    root.setLevel(max(package_logger.level, logging.WARNING))
    root.addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    except Exception as error:
        if log_format != "json":
            raise
        log.critical("%s", error, exc_info=not isinstance(error, StreamrankError))
        sys.exit(1)
    finally:
        logging.captureWarnings(False)
        root.removeHandler(handler)
        package_logger.setLevel(levels[0])
        root.setLevel(levels[1])
