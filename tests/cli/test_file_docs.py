import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

DOCS = Path(__file__).parents[2] / "docs"
TEXT = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("files.md", "commands.md"))


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


SCRIPT = "".join(find_code_blocks("sh"))


@pytest.fixture(autouse=True)
def _results_file(write_events):
    header, *rows = find_code_blocks("csv")[0].splitlines()
    write_events([header, *sorted(rows * 2)], "results.csv")
    shown = [{"sku": "Brazil"}, {"sku": "Chile"}]
    pd.DataFrame([{"type": "search", "shown": shown, "click": shown[0]}]).to_parquet("log.parquet")


@pytest.mark.parametrize("command", re.findall(r"(?m)^streamrank ((?:fit|evaluate) .*)", SCRIPT))
def test_documented_commands_succeed(cli, command):
    result = cli(*shlex.split(command))
    assert result.exit_code == 0 and re.search("Brazil|log-loss", result.stdout)


def test_documented_python_example_succeeds(capsys):
    exec(find_code_blocks("python")[0], {})
    assert "Brazil" in capsys.readouterr().out
