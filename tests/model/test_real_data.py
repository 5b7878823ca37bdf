import functools
import gzip
import json

import choix
import numpy as np
import pytest

from tests import oracle
from tests.support import solve_events

DATASETS = ["arena", "f1", "football", "llmfao", "nascar", "nascar83", "sfshop", "sfwork", "tennis"]


@functools.lru_cache(1)
def read_events(data, name):
    with gzip.open(data / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize("estimator", ["asr", "asr-mle"])
@pytest.mark.parametrize("name", DATASETS)
def test_scores_match_the_reference(data, reference, name, estimator):
    events = read_events(data, name)
    snapshot = solve_events(events, estimator=estimator)
    assert oracle.compute_max_error(snapshot, reference.fit(events, estimator)) < 1e-5
    assert snapshot.events == len(events)


@pytest.mark.parametrize("estimator", ["asr", "asr-mle"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("football", {"half_life": 4 * 365 * 86400}),
        ("football", {"half_life": 86400}),  # tens of thousands of half-lives
        ("football", {"set_prior": 0.2, "prior": 0.25}),
    ],
    ids=str,
)
def test_options_match_the_reference(data, reference, name, options, estimator):
    events = read_events(data, name)
    snapshot = solve_events(events, estimator=estimator, **options)
    assert oracle.compute_max_error(snapshot, reference.fit(events, estimator, **options)) < 1e-5


def test_no_choice_matches_the_reference_of_each_estimator(data, reference):
    events = read_events(data, "sfshop")
    snapshot = solve_events(events, estimator="asr", no_choice=True)
    assert oracle.compute_max_error(snapshot, reference.fit(events, "asr", no_choice=True)) < 1e-5
    snapshot = solve_events(events, with_se=True, no_choice=True)
    scores, se = oracle.fit_no_choice_model(events)
    assert snapshot.scores == pytest.approx([scores[item] for item in snapshot.items], abs=1e-5)
    assert snapshot.se == pytest.approx([se[item] for item in snapshot.items], rel=1e-6)


@pytest.mark.parametrize(("estimator", "peer"), [("asr", "lsr_top1"), ("asr-mle", "ilsr_top1")])
@pytest.mark.parametrize("name", ["sfwork", "sfshop"])
def test_scores_match_choix(data, name, estimator, peer):
    events = read_events(data, name)
    snapshot = solve_events(events, estimator=estimator, prior=0)
    find_index = snapshot.find_index
    losers = [[find_index(i) for i in e["items"] if i != e["winner"]] for e in events]
    choices = list(zip([find_index(e["winner"]) for e in events], losers, strict=True))
    assert snapshot.scores == pytest.approx(getattr(choix, peer)(len(snapshot), choices), abs=1e-6)


@pytest.mark.parametrize("name", ["sfwork", "nascar83", "nascar", "llmfao"])
def test_published_fits_are_matched_to_their_printed_precision(data, name):
    fit = json.loads((data / "published.json").read_text())[name]
    snapshot = solve_events(read_events(data, name), estimator=fit["estimator"], prior=fit["prior"])
    for item, printed in fit["values"].items():
        if fit["scale"] == "worth":  # printed in full, from a solver that stopped at 1e-6
            assert snapshot[item].weight == pytest.approx(printed, abs=1e-6)
        else:
            decimals = max(len(str(printed).partition(".")[2]), 2)
            actual = snapshot[item].score - snapshot[fit["zero"]].score
            assert np.round(actual, decimals) == pytest.approx(printed)
