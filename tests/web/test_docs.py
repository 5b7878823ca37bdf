"""Runs the examples in docs/api.md and docs/snapshots.md unmodified."""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.support import make_wins
from tests.web.event_builders import append_events
from tests.web.serving import serve_events
from tests.web.test_schemas import SNAPSHOT_VALIDATOR

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
RELEASED_EXAMPLE = Path(__file__).parents[1] / "released" / "0.1.0" / "recommend.txt"


def read_example(page, substring):
    blocks = re.findall(r"```\w+\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)
    return next(block for block in blocks if substring in block)


def test_the_curl_examples_return_the_documented_results():
    with serve_events(make_wins("AC/DC", "Queen", 3)) as service:
        script = read_example("api.md", "curl").replace("http://127.0.0.1:9464", service.server.url)
        top, item, probabilities = (
            json.loads(subprocess.check_output(f"{line} -s --noproxy '*'", shell=True))
            for line in script.splitlines()
        )
    assert (len(top["items"]), item["rank"]) == (2, 1)
    assert [row["item"] for row in probabilities["items"]] == ["AC/DC", "unheard of", "Queen"]


def test_the_example_snapshot_message_conforms_to_the_schema():
    assert SNAPSHOT_VALIDATOR.is_valid(json.loads(read_example("snapshots.md", '"item_count"')))


def test_the_example_recommender_and_its_released_version_rank_candidates(broker, topic, tmp_path):
    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)

    clicks = [{"ranking": ["scarf", "hat", "socks", "boots"]}] * 20
    append_events(tmp_path / "clicks.jsonl", [*clicks, {"item": "withdrawn", "hidden": True}])
    (tmp_path / "recommend.py").write_text(read_example("snapshots.md", "class Recommender"))
    flags = ["-b", broker, "-t", topic]
    run_python("-m", "streamrank", "send", "clicks.jsonl", *flags)
    run_python("-m", "streamrank", "run", *flags, "--http", "off", "--exit-at-end")
    (show,) = run_python("recommend.py", broker, topic, "withdrawn", "new", "hat").splitlines()
    assert sorted(show.split()[1:]) == ["hat", "new"]

    output = run_python(RELEASED_EXAMPLE, broker, topic, "boots", "new", "hat", "scarf")
    best, show = output.splitlines()
    assert best == "best: scarf hat new"
    assert len(set(show.split()[1:]) & {"boots", "new", "hat", "scarf"}) == 3
