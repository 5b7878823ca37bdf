import subprocess

import pytest

from tests.cli.events import COMMAND, THREE_TO_ONE, get_score_gap, parse_messages
from tests.support import make_wins


def test_send_run_and_top_share_one_config_file(cli, write_events, broker, topic):
    keys = [f"bootstrap_servers = '{broker}'", f"topic = '{topic}'", "http = 'off'", "prior = 2"]
    config = ["--config", write_events(keys, "streamrank.toml")]
    path = write_events([*THREE_TO_ONE, "", *make_wins("a", "b", board="x")])
    assert cli("send", path, *config, "-X", "linger.ms=1").stdout.startswith("Sent 5 records")
    assert "does not exist" in cli("top", *config, "--timeout", 0).stderr

    subprocess.run([*COMMAND, "run", *config, "--exit-at-end"], check=True)
    published = parse_messages(cli("top", *config, "--format", "json").stdout)
    fitted = parse_messages(cli("fit", path, *config, "--format", "json").stdout)
    event_counts = [(message["board"], message["events"]) for message in published]
    assert event_counts == [("default", 4), ("x", 1)]
    expected_gaps = pytest.approx(list(map(get_score_gap, fitted)), abs=1e-5)
    assert list(map(get_score_gap, published)) == expected_gaps
    assert cli("top", *config, "--board", "x").stdout.startswith("x: 2 items")


def test_table_with_an_invalid_row_sends_no_records(cli, write_events, broker, topic):
    kafka_flags = ["-b", broker, "-t", topic]
    games = ["left,right,winner", *["a,b,left"] * 2, "b,a,tie"]
    assert "line 5" in cli("send", write_events([*games, "a,b,c"], "a.csv"), *kafka_flags).stderr
    result = cli("send", write_events(games, "a.csv"), *kafka_flags)
    assert result.stdout.startswith("Sent 3 records")
    subprocess.run([*COMMAND, "run", *kafka_flags, "--http=off", "--exit-at-end"], check=True)
    (published,) = parse_messages(cli("top", *kafka_flags, "--format=json").stdout)
    (fitted,) = parse_messages(cli("fit", "a.csv", "--format=json").stdout)
    assert published["events"] == 3
    assert get_score_gap(published) == pytest.approx(get_score_gap(fitted), abs=1e-5)


def test_send_reports_a_dropped_id_column(cli, write_events, broker, topic):
    path = write_events(["id,winner,loser", "1,a,b"], "a.csv")
    command = ["send", path, "-b", broker, "-t", topic]
    assert 'Dropped the "id" column of 1 row' in cli(*command).stderr
    assert "Dropped" not in cli(*command, "--dedupe").stderr


def test_similar_ids_across_json_files_produce_a_warning(cli, write_events):
    paths = [write_events(make_wins(n, "Bo"), f"{i}.jsonl") for i, n in enumerate(["Ada", "ada"])]
    result = cli("fit", *paths, "--format=json")
    assert parse_messages(result.stdout)[0]["events"] == 2
    assert "count as two items" in result.stderr
