import json
import signal
import subprocess

import pytest

import streamrank
from tests.cli.events import COMMAND, THREE_TO_ONE, get_score_gap, parse_messages
from tests.support import make_wins

RUN = [*COMMAND, "run", "--http", "off", "--input"]


def wait_for_event_count(service, count):
    for line in service.stdout:
        if (message := json.loads(line))["events"] == count and message["convergence"]["converged"]:
            return message
    pytest.fail(f"the service ended early: {service.stderr.read()}")


@pytest.fixture
def start_service():
    services = []

    def start_process(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        services.append(subprocess.Popen([*RUN, *arguments], text=True, **pipes))
        return services[-1]

    yield start_process
    for service in services:
        service.kill()
        service.communicate()


def test_file_counts_are_exact_across_restart_and_rotation(start_service, write_events, tmp_path):
    path = write_events([*THREE_TO_ONE, "invalid"])
    service = start_service(path)
    wait_for_event_count(service, 4)
    write_events(make_wins("a", "b"), mode="a")
    before = wait_for_event_count(service, 5)
    service.send_signal(signal.SIGTERM)
    assert "line 5 skipped" in service.communicate()[1]
    assert service.returncode == 0

    write_events(make_wins("a", "b"), mode="a")
    service = start_service(path)
    after = wait_for_event_count(service, 6)
    assert after["version"] > before["version"]
    assert after["offsets"] == {"file": {"0": path.stat().st_size}}
    batch = streamrank.fit(THREE_TO_ONE + make_wins("a", "b", 2))
    assert get_score_gap(after) == pytest.approx(batch["a"].score - batch["b"].score, abs=1e-5)
    (dead_letter,) = parse_messages((tmp_path / "streamrank-state/dead.jsonl").read_text())
    assert (dead_letter["line"], dead_letter["value"]) == (5, "invalid")

    write_events(make_wins("b", "a"))
    assert "no longer starts with" in service.communicate()[1]
    assert service.returncode == 1
    # The remedy that the error message suggests, which requires the saved counts.
    command = [*RUN, "-", "--state-dir", "streamrank-state"]
    output = subprocess.check_output(command, input=path.read_bytes())
    assert parse_messages(output)[-1]["events"] == 7


def test_service_exits_at_end_of_standard_input_without_writing_state(write_events, tmp_path):
    path = write_events(THREE_TO_ONE)
    last = parse_messages(subprocess.check_output([*RUN, "-"], input=path.read_bytes().strip()))[-1]
    assert (last["events"], last["convergence"]["converged"]) == (4, True)
    assert list(tmp_path.iterdir()) == [path]
