import json
import os

import pytest
from click.testing import CliRunner

from streamrank.cli import main


@pytest.fixture(autouse=True)
def _isolated_environment(tmp_path, monkeypatch):
    """Run commands in an empty directory, without the developer's STREAMRANK_* variables."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("STREAMRANK_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def cli():
    """A function that runs a command in this process. An unhandled exception fails the test."""

    def run_command(*arguments, env=None):
        return CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)

    return run_command


@pytest.fixture
def write_events(tmp_path):
    """A function that writes events, or raw lines, to a file and returns its path."""

    def write_file(events, name="events.jsonl", mode="w"):
        with (tmp_path / name).open(mode, encoding="utf-8") as file:
            file.writelines(f"{e if isinstance(e, str) else json.dumps(e)}\n" for e in events)
        return tmp_path / name

    return write_file
