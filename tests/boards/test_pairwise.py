"""`max_set_members` and the conversion to the pairwise likelihood."""

import logging
import pickle
from collections import Counter

import numpy as np
import pytest
from scipy.optimize import minimize

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.boards.state_validation import InvalidStateError
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions
from streamrank.config.service_defaults import apply_service_defaults
from streamrank.config.settings import Settings
from streamrank.events import decode_events
from streamrank.events.flattening import tokenize_strings
from streamrank.formats.snapshots import build_summary, read_summary
from streamrank.state import State
from tests.cluster.shards import InProcessShardGroup
from tests.pairwise_support import assert_same_fit, generate_events, get_scores, solve_pairwise
from tests.support import apply_events, restore_boards, solve_board, solve_events

REPORT_KEYS = ("converged", "iterations", "residual", "error")
MODELS = [
    {},
    {"no_choice": True},
    {"position_bias": True},
    {"no_choice": True, "position_bias": True, "half_life": "2d"},
]


def count_reference_pairs(events):
    """Apply the documented rule to each choice of `events`, which have no no-choice item."""
    pairs = Counter()

    def add_choice(winner, members, weight):
        hashes = tokenize_strings(members).fingerprints[:, 0]
        ring = [members[index] for index in np.argsort(hashes)]
        position = ring.index(winner)
        rivals = {ring[(position + step) % len(ring)] for step in range(-4, 5)} - {winner}
        for rival in rivals:
            pairs[winner, rival] += weight * 2 / (len(rivals) + 1)

    for event in events:
        ranking = event.get("ranking") or [event["winner"], *filter(None, [event.get("loser")])]
        groups = [group if isinstance(group, list) else [group] for group in ranking]
        remaining = set(event.get("items", ())).union(*groups)
        for group in groups:
            remaining -= set(group)
            for winner in group:
                add_choice(winner, [winner, *remaining], event["weight"])
                add_choice(winner, group, event["weight"] / len(group))
    return pairs


def test_a_converted_board_fits_the_documented_pairs():
    events = generate_events(0)
    pairs = count_reference_pairs(events)
    names = sorted({name for pair in pairs for name in pair})
    winners, losers = np.searchsorted(names, list(pairs)).T
    wins = np.array(list(pairs.values()))

    def compute_loss(scores):
        prior = np.logaddexp(0, scores) + np.logaddexp(0, -scores)
        return wins @ np.logaddexp(0, scores[losers] - scores[winners]) + prior.sum()

    expected = minimize(compute_loss, np.zeros(len(names)), jac="3-point", tol=1e-9).x
    snapshot = solve_events(events, max_set_members=100)
    assert snapshot.likelihood == "pairwise"
    assert get_scores(snapshot) == pytest.approx(dict(zip(names, expected, strict=True)), abs=1e-5)


def test_with_no_choice_an_item_is_compared_only_with_no_click():
    slate = {"items": ["a", "b", "c"]}
    clicks = {"a": 30, "b": 10, "c": 5, None: 100}
    events = [slate | {"winner": item, "weight": count} for item, count in clicks.items()]
    events.append({"items": ["a", "b"], "winner": None, "weight": 100})
    snapshot = solve_events(events, no_choice=True, prior=1e-6, max_set_members=3)
    odds = np.exp(snapshot.scores - snapshot.no_choice_score)
    assert odds == pytest.approx([30 / 200, 10 / 200, 5 / 100], rel=1e-3)


@pytest.mark.parametrize("options", MODELS)
def test_order_batch_size_restarts_and_duplicates_do_not_change_the_scores(options):
    events, model = generate_events(1, **options), ModelOptions(max_set_members=2000, **options)
    expected = solve_pairwise(events, **options)
    assert_same_fit(solve_events(events, max_set_members=2000, **options), expected)
    boards, likelihoods = LocalBoardSet(model), []
    for start in range(0, len(events), 20):
        apply_events(boards, events[::-1][start : start + 20] + events[-5:])
        likelihoods.append(solve_board(boards).likelihood)
        boards = restore_boards(boards, model)
    assert likelihoods[0] == "full"
    assert_same_fit(solve_board(boards), expected)


@pytest.mark.parametrize("options", MODELS)
def test_a_retraction_and_its_event_cancel_across_the_conversion(options):
    kept, earlier, later = (generate_events(seed, count=48, **options) for seed in (2, 3, 4))
    earlier[0]["weight"] = earlier[4]["weight"] = 1e13 / 7
    kept[0]["ts"] = 9e5
    retract = [event | {"retract": True} for event in earlier + later]
    boards = LocalBoardSet(ModelOptions(**options))
    apply_events(boards, kept + earlier + retract[len(earlier) :])
    boards = restore_boards(boards, ModelOptions(max_set_members=100, **options))
    apply_events(boards, retract[: len(earlier)] + later)
    assert_same_fit(solve_board(boards), solve_pairwise(kept, **options), 1e-5)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
@pytest.mark.parametrize(("limit", "expected"), [(5, "pairwise"), (6, "full")])
def test_the_limit_applies_to_the_peak_of_the_non_zero_sets(batch_size, limit, expected):
    first, second, third = ({"items": [1, 2, item], "winner": 1} for item in (3, 4, 5))
    events = [first, first | {"retract": True}, second, third, third | {"retract": True}]
    ranker = streamrank.Ranker(max_set_members=limit)
    for start in range(0, len(events), batch_size):
        ranker.update(events[start : start + batch_size])
        ranker = pickle.loads(pickle.dumps(ranker))
    assert ranker.solve().likelihood == expected


def test_only_the_board_over_the_limit_converts_and_it_stays_converted(caplog):
    events, model = generate_events(5), ModelOptions(max_set_members=2000)
    small = [event | {"board": "small"} for event in events[:16]]
    boards = LocalBoardSet(model)
    with caplog.at_level(logging.INFO):
        apply_events(boards, small[:8] + events[:200])
        apply_events(boards, small[8:] + events[200:220])
        boards = restore_boards(boards, ModelOptions())
        apply_events(boards, events[220:])
    assert caplog.messages == [
        "board 'default' has exceeded max_set_members=2000, and now uses the pairwise likelihood"
    ]
    assert_same_fit(solve_board(boards), solve_pairwise(events))
    assert_same_fit(solve_board(boards, "small"), solve_events(small))
    summary = build_summary(solve_board(boards)) | {"convergence": dict.fromkeys(REPORT_KEYS)}
    assert read_summary(summary)["likelihood"] == summary.pop("likelihood") == "pairwise"
    assert read_summary(summary)["likelihood"] == "full"


def test_prediction_metrics_score_the_whole_slate():
    boards = LocalBoardSet(ModelOptions(no_choice=True, max_set_members=0))
    apply_events(boards, [{"items": ["a", "b"], "winner": "a"}])
    result = apply_events(boards, [{"items": list(range(19)), "winner": None}])
    assert boards["default"].is_pairwise
    assert (result.predicted_weight, result.log_loss) == pytest.approx((1, np.log(20)))


def test_the_state_is_bounded_by_items_times_slots():
    rng = np.random.default_rng(6)
    boards = LocalBoardSet(ModelOptions(no_choice=True, position_bias=True, max_set_members=5000))
    for _ in range(4):
        slates = rng.random((3000, 50)).argsort()[:, :10].tolist()
        events = [
            {"items": slate, "winner": None if row % 5 else slate[3]}
            for row, slate in enumerate(slates)
        ]
        apply_events(boards, events)
        assert boards.get_sizes().sets == 50 * 10


@pytest.mark.parametrize("options", MODELS[:3])
def test_the_memory_estimate_bounds_a_batch_on_a_converted_board(options):
    rng, boards = (
        np.random.default_rng(7),
        LocalBoardSet(ModelOptions(max_set_members=0, **options)),
    )
    apply_events(boards, [{"ranking": [1, 2, 3]}])
    for _ in range(3):
        slates = rng.permutation(20_000).reshape(-1, 20).tolist()
        events = decode_events([{"items": slate, "ranking": slate} for slate in slates], 0.0)
        size_before, estimate = boards.get_sizes().bytes, boards.estimate_apply_bytes(events)
        boards.apply_events(events)
        assert boards.get_sizes().bytes - size_before <= estimate <= 20 * boards.get_sizes().bytes


@pytest.mark.parametrize("options", [{}, {"no_choice": True, "half_life": "2d"}])
def test_every_shard_converts_when_one_exceeds_the_limit(options):
    events, retracted = generate_events(8, **options), generate_events(9, count=8, **options)
    other = [event | {"board": "other"} for event in events[:8]]
    events[0]["ts"] = 9e5
    shards = InProcessShardGroup(3, max_set_members=3000, **options)
    shards.send_events(1, events[:8] + retracted + other)
    assert shards.solve_and_snapshot().likelihood == "full"
    shards.send_events(0, events[8:-8])
    restarted = shards.restart_shards()  # from a state in which only shard 0 has converted
    for group in (shards, restarted):
        group.solve_and_snapshot()
        group.send_events(2, events[-8:] + [event | {"retract": True} for event in retracted])
        assert_same_fit(group.solve_and_snapshot(tol=1e-9), solve_pairwise(events, **options))
        expected = solve_events(other, **options)
        assert_same_fit(group.solve_and_snapshot("other", tol=1e-9), expected)


def test_fit_has_no_limit_unless_one_is_given():
    events = generate_events(10)
    assert streamrank.fit(events).likelihood == "full"
    assert_same_fit(streamrank.fit(events, max_set_members=100), solve_pairwise(events), 1e-5)


def test_the_service_default_applies_only_where_no_limit_is_given(tmp_path):
    (config := tmp_path / "config.toml").write_text(
        '[boards.a]\nprior = 2\n[boards.b]\nmax_set_members = "none"\n'
        '[boards.c]\nmax_set_members = 7\n[boards.d]\nestimator = "asr"\n[boards.e]\nset_prior = 1'
    )
    settings = apply_service_defaults(Settings.from_sources({}, {}, config))
    limits = [options.max_set_members for options in (settings.model, *settings.boards.values())]
    assert limits == [2_000_000, 2_000_000, None, 7, None, None]


@pytest.mark.parametrize("options", [{"estimator": "asr"}, {"set_prior": 1}, {"solver": "power"}])
def test_options_that_need_whole_sets_refuse_a_limit(options):
    with pytest.raises(OptionError, match="max_set_members needs"):
        streamrank.Ranker(max_set_members=10, **options)


@pytest.mark.parametrize("names", [["unknown"], "default", [["default"]]])
def test_an_invalid_list_of_pairwise_boards_is_refused(names):
    boards = LocalBoardSet(ModelOptions())
    apply_events(boards, [{"ranking": [1, 2, 3]}])
    state = boards.export_state()
    with pytest.raises(InvalidStateError):
        invalid = State(state.meta | {"pairwise_boards": names}, state.arrays)
        LocalBoardSet.from_state(invalid, ModelOptions())
