import json
import logging
from datetime import UTC, datetime

import pytest

from streamrank.common.errors import StreamrankError
from streamrank.monitoring.logs import configure_logging

log = logging.getLogger("streamrank.test")
CONTROL_CHARACTERS = 'é\x1b[2J\n{"level": "error"}\u202e\x9b\ud800'


def test_a_json_line_round_trips_the_message_as_ascii(capsys):
    before = datetime.now(UTC).replace(microsecond=0)
    with configure_logging("json", "info"):
        log.debug("unseen")
        log.warning("item %s", CONTROL_CHARACTERS)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isascii() and line.isprintable()
    fields = json.loads(line)
    assert before <= datetime.fromisoformat(fields.pop("time")) <= datetime.now(UTC)
    message = f"item {CONTROL_CHARACTERS}"
    assert fields == {"level": "warning", "logger": "streamrank.test", "message": message}


def test_text_format_escapes_newlines_and_control_characters(capsys):
    with configure_logging("text", "info"):
        log.error("item %s", CONTROL_CHARACTERS, exc_info=ValueError(CONTROL_CHARACTERS))
    first, *rest = capsys.readouterr().err.splitlines()
    assert first.endswith(r'item é\x1b[2J\n{"level": "error"}\u202e\x9b\ud800')
    assert rest and all(line.startswith(" ") and line.isprintable() for line in rest)


@pytest.mark.parametrize(
    ("error_type", "has_traceback"), [(StreamrankError, False), (KeyError, True)]
)
def test_the_error_that_ends_the_service_is_json_too(capsys, error_type, has_traceback):
    with pytest.raises(SystemExit, match="1"), configure_logging("json", "error"):
        raise error_type("the cause")
    fields = json.loads(capsys.readouterr().err)
    assert "the cause" in fields["message"]
    assert (fields["level"], "exception" in fields) == ("critical", has_traceback)


def test_the_kafka_client_logs_a_repeated_error_once_and_no_debug_lines(capsys):
    client = logging.getLogger("kafka.test")
    with configure_logging("text", "debug"):
        for attempt in range(100):
            client.debug("request %d", attempt)
            client.error("connection %d lost", attempt)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("connection 0 lost")
