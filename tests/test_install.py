import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.integration, pytest.mark.timeout(900)]  # the build compiles the kernels

ROOT = Path(__file__).parents[1]
# Prints the kernels that a command compiles.
RUN_COMMAND = """
import sys
from numba.core import event
from streamrank.cli import main

with event.install_recorder("numba:compile") as recorder:
    main(sys.argv[1:], standalone_mode=False)
names = {record.data["dispatcher"].py_func.__name__ for _, record in recorder.buffer}
sys.exit(f"compiled: {sorted(names)}" if names else None)
"""


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """The extracted contents of a newly built wheel."""
    directory = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", directory]
    subprocess.run([*build, ROOT], check=True)
    (wheel,) = directory.glob("streamrank-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "contents")
    return directory / "contents"


def list_package_files(root):
    paths = (path.relative_to(root) for path in (root / "streamrank").rglob("*") if path.is_file())
    return {path for path in paths if not {"__pycache__", "precompiled"} & set(path.parts)}


def test_wheel_contains_every_package_file_and_the_entry_point(wheel_directory):
    assert Path("streamrank/py.typed") in list_package_files(wheel_directory)
    assert list_package_files(wheel_directory) == list_package_files(ROOT)
    (entry_points,) = wheel_directory.glob("*.dist-info/entry_points.txt")
    assert "streamrank = streamrank.cli:main" in entry_points.read_text()


@pytest.mark.parametrize(
    "command",
    [
        "fit games.csv",
        "run --input games.jsonl --exit-at-end --http off",
    ],
)
def test_the_first_command_of_a_wheel_compiles_nothing(wheel_directory, tmp_path, command):
    rows = ["model_a,model_b,winner", "ann,bo,model_a", "bo,cy,tie", "cy,ann,model_b"]
    (tmp_path / "games.csv").write_text("\n".join(rows) + "\n")
    (tmp_path / "games.jsonl").write_text('{"winner": "ann", "loser": "bo"}\n')
    variables = {"PYTHONPATH": str(wheel_directory), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(
        [sys.executable, "-c", RUN_COMMAND, *command.split()],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "ann" in result.stdout
