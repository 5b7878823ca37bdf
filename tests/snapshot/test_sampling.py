import csv
import json
import pickle
from collections import Counter
from statistics import NormalDist

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.closed_loop import BetaPolicy, SnapshotPolicy, simulate_clicks
from streamrank import Ranker
from streamrank.cli import main
from streamrank.formats.weights import WeightsEncoder
from streamrank.snapshot import Snapshot
from tests.cluster.shards import InProcessShardGroup
from tests.pipeline.driver import assemble_snapshot
from tests.published import make_long_names, make_snapshot
from tests.support import make_wins, solve_events


def measure_selection_rate(snapshot, item, other):
    rng = np.random.default_rng(0)
    return Counter(snapshot.sample([item, other], 1, rng)[0] for _ in range(3000))[item] / 3000


def make_impressions(item, click_count, impression_count):
    counts = {item: click_count, None: impression_count - click_count}
    return [{"items": [item], "winner": winner, "weight": n} for winner, n in counts.items()]


@pytest.mark.parametrize("prior", [0.25, 2, 16])
def test_unseen_item_is_sampled_with_the_prior_variance(prior):
    snapshot = make_snapshot({"a": 0.5}, se=np.zeros(1), comparisons=np.array([1e9]), prior=prior)
    expected = 1 - NormalDist(0, np.sqrt(2 / prior)).cdf(0.5)
    assert measure_selection_rate(snapshot, "unseen", "a") == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("with_se", [False, True])
def test_rarely_shown_items_do_not_add_variance_to_the_others(with_se):
    events = make_impressions("a", 1050, 20_000) + make_impressions("b", 1000, 20_000)
    events += [event for item in range(10) for event in make_impressions(item, 1, 20)]
    snapshot = solve_events(events, with_se, no_choice=True)
    rng = np.random.default_rng(1)
    expected = np.mean(rng.beta(1050, 18_950, 10**5) > rng.beta(1000, 19_000, 10**5))
    assert measure_selection_rate(snapshot, "a", "b") == pytest.approx(expected, abs=0.04)


def test_two_items_are_sampled_with_the_variance_of_their_difference():
    snapshot = solve_events(make_wins("a", "b", 55) + make_wins("b", "a", 45), True, prior=0)
    expected = NormalDist(0, np.sqrt(1 / 55 + 1 / 45)).cdf(np.log(55 / 45))
    assert measure_selection_rate(snapshot, "a", "b") == pytest.approx(expected, abs=0.025)


def test_sample_returns_distinct_ids_and_is_reproducible_by_seed():
    snapshot, candidates = Snapshot.create_empty(), [*range(50), *range(50)]
    assert sorted(map(int, snapshot.sample(candidates, 99))) == list(range(50))
    assert snapshot.sample(candidates, 9, 1) == snapshot.sample(iter(candidates), 9, 1)
    assert snapshot.sample(candidates, 9, 1) != snapshot.sample(candidates, 9, 2)
    assert snapshot.sample([], 3) == snapshot.sample(candidates, 0) == []
    with pytest.raises(ValueError, match="candidates must be a list"):
        snapshot.sample("abc", 1)
    with pytest.raises(ValueError, match="k must be 0 or more"):
        snapshot.sample(candidates, -1)


def test_hidden_items_are_never_sampled_from_a_ranker_or_from_weights_messages():
    ranker, encoder, messages = Ranker(), WeightsEncoder(0.01, 16_384), []
    without_counts = make_long_names(40)  # these need several messages
    candidates, hidden = {"a", "b", "c", "unseen", *without_counts}, set()
    ranker.update([{"ranking": ["a", "b", "c"]}])
    for encode, changes in [
        (encoder.encode_full_copy, dict.fromkeys(["a", *without_counts[:30]], True)),
        (encoder.encode_delta, dict.fromkeys(without_counts[30:], True)),
        (encoder.encode_delta, {"a": False, "b": True, without_counts[0]: False}),
        (encoder.encode_delta, {}),
        (encoder.encode_full_copy, {"b": False}),
    ]:
        ranker.update([{"item": item, "hidden": value} for item, value in changes.items()])
        hidden = {item for item in hidden | changes.keys() if changes.get(item, True)}
        messages += encode(snapshot := ranker.solve())
        restored = pickle.loads(pickle.dumps(ranker)).solve()
        for copy in (snapshot, restored, assemble_snapshot(messages, "default")):
            assert set(copy.sample(candidates, 99)) == candidates - hidden
            assert set(copy.items) == {"a", "b", "c"} - hidden


def test_snapshot_pickled_without_the_added_fields_has_their_defaults():
    snapshot = make_snapshot({"a": 0.0})
    del vars(snapshot)["likelihood"], vars(snapshot)["hidden_slots"]
    restored = pickle.loads(pickle.dumps(snapshot))
    assert (restored.likelihood, restored.sample(["a"])) == ("full", ["a"])


def test_click_rates_equal_the_observed_rates_in_every_output(tmp_path):
    events = make_impressions("a", 2e5, 1e6) + make_impressions("b", 5e4, 1e6)
    snapshot, expected = solve_events(events, no_choice=True), pytest.approx([0.2, 0.05], abs=1e-4)
    assert snapshot.click_rates == expected
    assert snapshot.to_pandas()["click_rate"].tolist() == expected
    assert snapshot.get_click_rates(["unseen"]) == pytest.approx(
        1 / (1 + np.sqrt(4 * 19)), abs=1e-4
    )
    assert solve_events(make_wins("a", "b")).click_rates is None

    (path := tmp_path / "clicks.jsonl").write_text("\n".join(map(json.dumps, events)))
    table, csv_text, message = (
        CliRunner().invoke(main, ["fit", str(path), "--no-choice", "--format", name]).stdout
        for name in ("table", "csv", "json")
    )
    assert all(text in table for text in ("click rate", "20.0%", "5.00%"))
    assert [float(row["click_rate"]) for row in csv.DictReader(csv_text.splitlines())] == expected
    assert [row["click_rate"] for row in json.loads(message)["items"]] == expected


def test_sample_earns_more_clicks_than_beta_bernoulli_thompson_sampling():
    ours, beta = (
        sum(simulate_clicks(policy, seed, 60, 20, 150) for seed in range(3))
        for policy in (SnapshotPolicy, BetaPolicy)
    )
    assert ours > beta


def test_items_hidden_on_any_shard_are_never_sampled():
    shards = InProcessShardGroup(2)
    shards.send_events(0, [{"ranking": ["a", "b", "c"]}])
    shards.send_events(1, [{"item": item, "hidden": True} for item in ("a", "without counts")])
    assert shards.solve_and_snapshot().sample(["a", "b", "without counts"]) == ["b"]
