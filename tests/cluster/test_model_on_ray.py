"""Every term of the model, on two real Ray workers."""

from pathlib import Path

import numpy as np
import orjson
import pytest

import streamrank
from streamrank.kafka.client import Connection, create_topics
from tests.cluster.term_mixtures import fit_reference, generate_mixture, read_doubles
from tests.cluster.test_on_ray import build_fit_command, build_run_command, run_successfully
from tests.cluster.test_parameter_blocks import RECOMMENDER_OPTIONS, generate_impressions
from tests.cluster.test_shards import get_column
from tests.kafka import peer
from tests.model.term_support import compute_error
from tests.pairwise_support import assert_same_fit

RECOMMENDER_CONFIG = Path(__file__).parents[2] / "configs" / "recommender.toml"


def produce_alternately(broker, topic, events):
    """Produce to both partitions, so that each worker counts half of `events`."""
    producer = peer.create_producer(broker)
    for index, event in enumerate(events):
        producer.produce(topic, orjson.dumps(event), partition=index % 2)
    peer.flush_producer(producer, topic)


def test_a_restarted_service_matches_the_reference_and_one_process(
    broker, topic, tmp_path, ray_address, data, reference_model
):
    """Boards with the options of recommender.toml, with long rankings, and with other terms."""
    rng, mixtures = np.random.default_rng(0), {f"m{i}": generate_mixture(i) for i in range(4)}
    mixtures["doubles"] = read_doubles(data), {"prior": 1.0, "no_choice": False}
    rankings = [{"ranking": rng.permutation(150)[:100].tolist()} for _ in range(30)]
    mixtures["rankings"] = rankings, {"prior": 1.0, "no_choice": False}
    config = RECOMMENDER_CONFIG.read_text() + "[boards.pairwise]\nmax_set_members = 2000\n"
    impressions = generate_impressions(rng)
    events = [event | {"board": ["default", "pairwise"]} for event in impressions]
    for name, (board_events, options) in mixtures.items():
        options = options | {"position_bias": False, "half_life": "none"}
        lines = [f"{key} = {orjson.dumps(value).decode()}\n" for key, value in options.items()]
        config += f"[boards.{name}]\n{''.join(lines)}"
        events += [event | {"board": name} for event in board_events]
    retracted = [*events[:5], *events[1500:2700:50], *events[-35:-25]]
    events += [*retracted, *(event | {"retract": True} for event in reversed(retracted))]
    events = [events[index] for index in rng.permutation(len(events))]
    (tmp_path / "config.toml").write_text(config)
    create_topics(Connection(broker), {topic: {}}, partitions=2)
    flags = "--config", tmp_path / "config.toml", "--exit-at-end"
    for part in (events[:20_000], events[20_000:]):
        produce_alternately(broker, topic, part)
        state = tmp_path / "state"
        run_successfully(build_run_command(broker, topic, topic, state, ray_address, 2, *flags))

    with streamrank.SnapshotReader(broker, topic) as reader:
        snapshots = {
            name: reader.latest(name, timeout=60) for name in (*mixtures, "default", "pairwise")
        }
    for name, (board_events, options) in mixtures.items():
        expected = fit_reference(reference_model, board_events, **options)
        assert compute_error(snapshots[name], expected) < 1e-5, name
    for name, limit in (("default", None), ("pairwise", 0)):
        options = RECOMMENDER_OPTIONS | {"half_life": "14d", "max_set_members": limit}
        expected = streamrank.fit(impressions, **options)
        assert_same_fit(snapshots[name], expected, 1e-5)
        assert snapshots[name].prior == pytest.approx(expected.prior, rel=1e-5)
    expected = streamrank.fit(mixtures["m0"][0], **mixtures["m0"][1])
    assert get_column(snapshots["m0"], "se") == pytest.approx(get_column(expected, "se"), rel=1e-3)
    assert snapshots["m0"].tie_se == pytest.approx(expected.tie_se, rel=1e-3)


def test_fit_gives_style_control_by_category_and_overall(data, ray_address):
    path, flags = data / "llmfao_style.csv", ["--features=length:relative", "--tie-model=davidson"]
    flags += ["-c", "board=category", "--overall", "--workers=2"]
    output = run_successfully(build_fit_command(path, ray_address, *flags)).stdout
    boards = {message["board"]: message for message in map(orjson.loads, output.splitlines())}
    actual = boards.pop("overall")
    expected = streamrank.fit(path, features=["length:relative"], tie_model="davidson")
    assert len(boards) > 1
    assert sum(board["events"] for board in boards.values()) == actual["events"] == expected.events
    for field, column in (("score", "scores"), ("se", "se")):
        values = {row["item"]: row[field] for row in actual["items"]}
        assert values == pytest.approx(get_column(expected, column), abs=1e-5)
    coefficient, length = actual["coefficients"]["length"], expected.coefficients["length"]
    assert [coefficient["value"], coefficient["se"], actual["tie_score"]] == pytest.approx(
        [length.value, length.se, expected.tie_score], abs=1e-5
    )
