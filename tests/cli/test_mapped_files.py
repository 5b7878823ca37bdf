"""Tests paths, --where and configured inputs on files."""

import json

import duckdb
import pytest

VOTES = [("a", "b"), ("a", "b"), ("b", "c"), ("c", "a"), ("a", "c")]
RECORDS = [
    *(
        {
            "type": "vote",
            "meta": {"at": "2024-01-01T00:00:00Z"},
            "items": [{"id": w}, {"id": x}],
            "tap": {"id": w},
        }
        for w, x in VOTES
    ),
    {"type": "test", "meta": None, "items": [{"id": "c"}, {"id": "z"}], "tap": {"id": "z"}},
]
FLAGS = (
    "-c",
    "items=items[].id",
    "-c",
    "winner=tap.id",
    "-c",
    "ts=meta.at",
    "--where",
    "type=vote",
)
CONFIG = """
[[inputs]]
topic = "votes"
where = { type = "vote" }
columns = { items = "items[].id", winner = "tap.id", ts = "meta.at" }
"""


def fit_scores(cli, *arguments):
    result = cli("fit", *arguments, "--format", "csv")
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def expected(cli, write_events):
    return fit_scores(
        cli, write_events([{"winner": w, "loser": x} for w, x in VOTES], "plain.jsonl")
    )


@pytest.fixture(params=["jsonl", "parquet"])
def nested_file(request, write_events, tmp_path):
    path = write_events(RECORDS)
    if request.param == "parquet":
        columns = '* REPLACE (meta::STRUCT("at" TIMESTAMPTZ) AS meta)'
        duckdb.sql(f"COPY (SELECT {columns} FROM '{path}') TO '{tmp_path}/events.parquet'")
    return tmp_path / f"events.{request.param}"


def test_paths_and_a_filter_give_the_scores_of_plain_events(cli, nested_file, expected):
    assert fit_scores(cli, nested_file, *FLAGS) == expected
    assert "z" not in fit_scores(cli, nested_file, *FLAGS, "--half-life", "1000y")


def test_a_configured_input_applies_only_to_files_that_fit_it(cli, nested_file, expected, tmp_path):
    (config := tmp_path / "service.toml").write_text(CONFIG)
    assert fit_scores(cli, nested_file, "--config", config) == expected
    assert fit_scores(cli, "plain.jsonl", "--config", config) == expected


def test_a_filter_applies_to_csv_and_to_plain_events(cli, write_events, expected):
    rows = [*((w, x, 1) for w, x in VOTES[:2]), *((w, x, 2) for w, x in VOTES[2:]), ("z", "a", 3)]
    table = write_events(["winner,loser,season", *(",".join(map(str, r)) for r in rows)], "t.csv")
    events = write_events([{"winner": w, "loser": x, "season": season} for w, x, season in rows])
    for path in (table, events):
        assert fit_scores(cli, path, "--where", "season=1", "--where", "season=2") == expected
        result = cli("fit", path, "--where", "year=1")
        assert result.exit_code and "no column 'year' for --where" in result.stderr


def test_each_input_of_a_topic_reads_its_own_rows(cli, write_events, expected, tmp_path):
    records = [
        {"k": i % 2, **({"p": w, "q": x} if i % 2 else {"p": x, "q": w})}
        for i, (w, x) in enumerate(VOTES)
    ]
    (config := tmp_path / "service.toml").write_text(
        'topic = "t"\n[[inputs]]\nwhere = {k = 1}\ncolumns = {winner = "p", loser = "q"}\n'
        '[[inputs]]\nwhere = {k = 0}\ncolumns = {winner = "q", loser = "p"}\n'
    )
    assert fit_scores(cli, write_events(records), "--config", config) == expected


def test_evaluate_reads_a_mapped_file(cli, write_events):
    plain = [{"items": [w, x], "winner": w, "ts": "2024-01-01T00:00:00Z"} for w, x in VOTES]
    options = "--format", "json", "--half-life", "none", "--prior", "1", "--estimator", "asr-mle"
    mapped = cli("evaluate", write_events(RECORDS * 20), *FLAGS, *options)
    reference = cli("evaluate", write_events(plain * 20, "plain.jsonl"), *options)
    assert json.loads(mapped.stdout) == json.loads(reference.stdout)
