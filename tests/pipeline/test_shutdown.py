"""Background threads must neither crash nor delay the process's exit."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from streamrank.model.uncertainty import estimate_standard_errors
from streamrank.pipeline import standard_errors as refresher
from tests.pipeline.driver import TaskDriver, generate_games

# `atexit` runs handlers in reverse order, so this one runs after the package's handlers.
EXIT_SCRIPT = """
import atexit, threading
atexit.register(lambda: print([thread.name for thread in threading.enumerate()]))
from tests.pipeline.test_shutdown import create_busy_driver
driver = create_busy_driver()
{ending}
"""

# The thread holds the lock of sys.stdin, so the interpreter aborts if it is finalized.
BLOCKED_THREAD_SCRIPT = """
import atexit, sys, threading, time
from streamrank.cli import main
from streamrank.cli.demo.command import demo

def start_blocked_thread(**options):
    threading.Thread(target=sys.stdin.buffer.read, daemon=True).start()
    time.sleep(0.2)
    print("buffered output")
    {ending}

atexit.register(print, "handler ran", file=sys.stderr)
demo.callback, sys.argv = start_blocked_thread, ["streamrank", "demo"]
main()
"""


def start_slow_refresh():
    """Start an `se` job that takes minutes: conjugate gradients on an ill-conditioned chain."""
    driver, existing_threads = TaskDriver(weights=False), set(threading.enumerate())
    driver.ingest_values([{"items": [i, i + 1], "tie": True, "weight": 1e9} for i in range(40_000)])
    driver.ingest_values([{"winner": 0, "loser": 1}])
    driver.publish_slice()
    (thread,) = set(threading.enumerate()) - existing_threads
    assert thread.name == "se" and thread.is_alive()
    return driver, thread


def create_busy_driver():
    driver, _ = start_slow_refresh()
    driver.ingest_values([{"winner": 1, "loser": 2}])
    return driver


@pytest.mark.parametrize(("ending", "exit_status"), [("", 0), ("del driver; raise OSError", 1)])
def test_the_se_thread_ends_before_the_interpreter(ending, exit_status):
    command = [sys.executable, "-c", EXIT_SCRIPT.format(ending=ending)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (exit_status, "['MainThread']\n"), result.stderr


def test_deleting_the_task_cancels_the_se_thread():
    driver, thread = start_slow_refresh()
    del driver
    gc.collect()
    thread.join(20)
    assert not thread.is_alive()


def test_the_final_publish_cancels_the_se_thread_and_skips_only_the_slow_board(monkeypatch):
    driver, thread = start_slow_refresh()
    driver.ingest_values(generate_games(100, 10, board="small"))
    driver.boards.solve_boards(["small"])
    driver.boards["small"].compute_standard_errors()  # compiles outside the timeout
    expected_se = driver.boards.build_snapshot("small").se
    driver.ingest_values(generate_games(100, 10, board="copy"))
    monkeypatch.setattr(refresher, "_EXIT_TIMEOUT_SECONDS", 1.0)
    driver.publish_final()
    thread.join(20)
    assert not thread.is_alive()
    assert np.isnan(driver.task.view.snapshots["default"].se).all()
    assert driver.task.view.snapshots["copy"].se == pytest.approx(expected_se)


def test_a_dense_matrix_of_large_sets_can_be_cancelled_while_it_is_built():
    driver = TaskDriver()
    driver.ingest_values([{"items": list(range(n, 600)), "winner": n} for n in range(599)])
    covariance_input, checks = driver.boards["default"].build_covariance_input()[1], count(1)
    with pytest.raises(CancelledError):
        estimate_standard_errors(replace(covariance_input, is_cancelled=lambda: next(checks) == 4))


@pytest.mark.parametrize(
    ("ending", "exit_status"), [("", 0), ("sys.exit(3)", 3), ("raise KeyError('cause')", 1)]
)
def test_the_command_exits_with_its_status_while_a_daemon_thread_is_blocked(ending, exit_status):
    command = [sys.executable, "-c", BLOCKED_THREAD_SCRIPT.format(ending=ending)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        actual_status = process.wait(60)
        output, errors = process.stdout.read(), process.stderr.read()
    assert actual_status == exit_status, errors
    assert errors.endswith("handler ran\n")
    assert ("KeyError: 'cause'" in errors) == (exit_status == 1)
    if exit_status == 0:
        assert output == "buffered output\n"
