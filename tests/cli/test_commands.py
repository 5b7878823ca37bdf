import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from streamrank.cli import COMMANDS
from tests.cli.events import THREE_TO_ONE


def test_help_does_not_import_numba_scipy_kafka_or_rich():
    script = f"""
import sys
from streamrank.cli import main
for command in [[], *([name] for name in {COMMANDS})]:
    main([*command, "--help"], standalone_mode=False)
sys.exit(", ".join({{"numba", "scipy", "kafka", "rich"}} & set(sys.modules)) or None)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("Usage:") == len(COMMANDS) + 1


def test_version_flag_prints_the_package_version(cli):
    assert version("streamrank") in cli("--version").stdout


def test_compilation_is_reported_only_on_a_cache_miss(tmp_path):
    script = """
from streamrank.cli.compiling import announce_compiling
from streamrank.common.jit import jit_kernel

def double_value(x):
    return 2 * x

double_value.__module__ = "streamrank.common.jit"
with announce_compiling():
    compiled = jit_kernel(double_value)
    compiled(1), compiled(1.0)
"""
    (tmp_path / "probe.py").write_text(script)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "probe.py"]
    options = {"env": environment, "stderr": subprocess.STDOUT, "text": True}
    cold, warm = (subprocess.check_output(command, **options) for _ in range(2))
    assert (cold.count("Compiling"), warm) == (1, "")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("fit events.jsonl --priour 1", "--prior"),
        ("fit events.jsonl --half-life soon", "half_life: 'soon' is not a duration"),
        ("fit events.jsonl --config nowhere.toml", "cannot read nowhere.toml"),
        ("fit nowhere.jsonl", "does not exist"),
        ("send events.jsonl -t votes", "bootstrap_servers is not set"),
        ("send events.jsonl -X hunter2", "KEY=VALUE"),
        ("demo --prior 0", "prior=0"),
    ],
)
def test_invalid_argument_prints_an_error_and_no_output(cli, write_events, arguments, expected):
    write_events(THREE_TO_ONE)
    result = cli(*arguments.split())
    assert result.exit_code != 0
    assert expected in result.stderr
    assert "hunter2" not in result.stderr
    assert result.stdout == ""
