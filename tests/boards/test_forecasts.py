"""`half_life = "auto"`: calibration, order, retraction and stored state."""

import math
import pickle

import numpy as np
import pytest

from streamrank import Ranker, fit
from streamrank.boards import LocalBoardSet, forecast_journal
from streamrank.boards.state_validation import InvalidStateError
from streamrank.cluster.settings import build_shard_config
from streamrank.common.errors import EventError, OptionError
from streamrank.config.model_options import ModelOptions
from streamrank.config.settings import Settings
from streamrank.events import decode_events
from streamrank.state import State

NOW = 2e9
ITEM_COUNT = 20
TRUE_SCORES = np.linspace(-1, 1, ITEM_COUNT)
SHAPES = {
    "pairs": {},
    "draws": {"tie_model": "davidson", "position_bias": True, "features": "x"},
    "teams": {"features": "x", "margin": True},
    "slates": {"no_choice": True, "position_bias": True},
    "rankings": {},
}


def simulate_events(shape, count, seed=0):
    """Sample outcomes from TRUE_SCORES, with 0.5 per unit of x, and −0.4 per slot."""
    rng, options, events = np.random.default_rng(seed), SHAPES[shape], []
    for index in range(count):
        items = rng.permutation(ITEM_COUNT)[: 2 if shape in ("pairs", "draws") else 4]
        sides = items.reshape(2, 2) if shape == "teams" else items[:, None]
        utilities, event = TRUE_SCORES[sides].sum(axis=1), {"ts": 60.0 * index}
        if "features" in options:
            event["features"] = {"x": rng.normal(size=2).tolist()}
            utilities += 0.5 * np.array(event["features"]["x"])
        if "position_bias" in options:
            utilities -= 0.4 * np.arange(len(sides))
        if shape in ("draws", "slates"):
            utilities = np.append(utilities, utilities.mean() - 0.5 if shape == "draws" else 1.0)
        draws = utilities + rng.gumbel(size=len(utilities))
        if shape == "teams":
            event |= {"teams": sides.tolist(), "scores": draws.tolist()}
        elif shape == "rankings":
            event["ranking"] = items[np.argsort(-draws)].tolist()
        elif shape == "draws" and draws.argmax() == 2:
            event |= {"items": items.tolist(), "tie": True}
        else:
            event |= {"items": items.tolist(), "winner": [*items.tolist(), None][draws.argmax()]}
        events.append(event)
    return events


def create_boards(**options):
    return LocalBoardSet(ModelOptions.from_values(**{"half_life": "auto"} | options))


def apply_events(boards, events):
    result = boards.apply_events(decode_events(events, NOW), strict=True)
    boards.solve_boards(boards.names)
    return result


def solve_events(*batches, **options):
    ranker = Ranker(half_life="auto", **options)
    for batch in batches:
        ranker.update(batch)
    return ranker.solve()


def get_columns(snapshot):
    indices = snapshot.find_all(range(ITEM_COUNT))
    return np.array([snapshot.scores, snapshot.variances, snapshot.item_offsets])[:, indices]


def retract_events(events):
    return [event | {"retract": True} for event in events]


def compute_loss(snapshot, event):
    features, displayed = event.get("features"), snapshot.positions is not None
    if "ranking" in event:
        strengths = snapshot.probabilities(event["ranking"])
        return -sum(math.log(strengths[i] / strengths[i:].sum()) for i in range(3))
    if "teams" in event:
        return -math.log(
            snapshot.probabilities(event["teams"], features)[np.argmax(event["scores"])]
        )
    items = event["items"]
    if snapshot.tie_score is not None:
        outcomes = snapshot.outcome_probabilities(*items, features, displayed)
        return -math.log(outcomes[1 if "tie" in event else 2 * items.index(event["winner"])])
    no_choice = snapshot.compute_no_choice_probability(items, features, displayed) or 0.0
    if event["winner"] is None:
        return -math.log(no_choice)
    chosen = snapshot.probabilities(items, features, displayed)[items.index(event["winner"])]
    return -math.log(chosen * (1 - no_choice))


@pytest.mark.parametrize("shape", SHAPES)
def test_reported_loss_is_that_of_the_snapshot_before_the_batch(shape):
    boards, events = create_boards(**SHAPES[shape]), simulate_events(shape, 400)
    for end in (3, 300):  # the first snapshot lacks most items
        apply_events(boards, events[:3] if end == 3 else events[100:300])
        snapshot, batch = boards.build_snapshot("default"), events[end : end + 97]
        expected = sum(compute_loss(snapshot, event) for event in batch)
        assert apply_events(boards, batch).log_loss == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
def test_constant_parameters_are_recovered(shape):
    options = SHAPES[shape] | {"margin": False}
    snapshot = solve_events(simulate_events(shape, 12_000), **options)
    errors = snapshot.get_scores(range(ITEM_COUNT)) - TRUE_SCORES
    assert errors.std() < 0.15
    if "features" in options:
        coefficient = snapshot.coefficients["x"]
        assert abs(coefficient.value - 0.5) < 3 * coefficient.se < 0.1
    if "position_bias" in options:
        slots = np.arange(len(snapshot.positions))
        assert np.log(snapshot.positions) == pytest.approx(-0.4 * slots, abs=0.15)
    if shape == "draws":
        assert snapshot.tie_score == pytest.approx(-0.5, abs=0.1)
    if shape == "slates":
        assert snapshot.click_rates.mean() == pytest.approx(
            np.mean(1 / (1 + np.exp(1 - TRUE_SCORES))), abs=0.03
        )


def test_forecast_follows_the_documented_formula():
    snapshot = solve_events(simulate_events("pairs", 500))
    scores, variances, offsets = get_columns(snapshot)[:, [3, 17]]
    gap = (scores + offsets) @ [1, -1] / math.sqrt(1 + math.pi * variances.sum() / 8)
    assert snapshot.probabilities([3, 17])[0] == pytest.approx(1 / (1 + math.exp(-gap)))
    assert (
        snapshot.anchor_scores(3, 9).probabilities([3, 17])[0] == snapshot.probabilities([3, 17])[0]
    )


def test_scores_follow_a_reversal_of_the_strengths():
    events = simulate_events("pairs", 8000)
    for event in events[6000:]:
        event["winner"] = sum(event["items"]) - event["winner"]
    assert np.corrcoef(get_columns(solve_events(events))[0], TRUE_SCORES)[0, 1] < -0.85


def test_time_scale_has_no_effect():
    events = simulate_events("pairs", 2000)
    faster = [event | {"ts": 1e9 + event["ts"] / 500} for event in events]
    assert get_columns(solve_events(faster)) == pytest.approx(
        get_columns(solve_events(events)), abs=1e-4
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_batches_solves_and_restarts_have_no_effect(shape, monkeypatch):
    """The stream spans many epochs, and has late events and retractions beyond the journal."""
    monkeypatch.setattr(forecast_journal, "EPOCH_MEMBERS", 200)
    rng, events = np.random.default_rng(1), simulate_events(shape, 900)
    times = np.r_[np.arange(900), np.arange(0, 900, 9) + rng.integers(1, 300, 100)]
    times[:600] += rng.integers(0, 2, 600) * rng.integers(0, 250, 600)
    events += retract_events(events[::9])
    events = [events[index] for index in np.argsort(times, kind="stable")]
    whole, split = create_boards(**SHAPES[shape]), create_boards(**SHAPES[shape])
    apply_events(whole, events)
    for index, start in enumerate(range(0, len(events), 23)):
        apply_events(split, events[start : start + 23])
        if index % 5 == 4:
            split = LocalBoardSet.from_state(split.export_state(), split["default"].options)
    expected, actual = (get_columns(b.build_snapshot("default")) for b in (whole, split))
    assert np.array_equal(actual, expected)
    assert len(whole._registry.forecaster.journal.get_events().members) <= 2 * 204


@pytest.mark.parametrize("shape", SHAPES)
def test_retractions_and_late_events_are_exact_within_the_journal(shape):
    events, options = simulate_events(shape, 1000), SHAPES[shape]
    kept, voided = events[::2], events[1::2]
    expected = get_columns(solve_events(kept, **options))
    late = kept[250:], voided[:400], retract_events(voided), kept[:250], voided[400:]
    ranker = Ranker(half_life="auto", **options)
    for batch in late:
        ranker.update(batch)
        ranker.solve()
        ranker = pickle.loads(pickle.dumps(ranker))
    assert get_columns(ranker.solve()) == pytest.approx(expected, abs=1e-6)


def test_retraction_may_use_another_form_and_part_of_the_weight():
    events = simulate_events("pairs", 200)
    added = {"items": [0, 1], "scores": [1, 5], "ts": 90, "weight": 3}
    retraction = {"winner": 1, "loser": 0, "ts": 90, "weight": 2, "retract": True}
    expected = get_columns(solve_events([*events, added | {"weight": 1}]))
    assert np.array_equal(get_columns(solve_events([*events, added], [retraction])), expected)


def test_retractions_beyond_the_journal_remove_most_of_their_effect(monkeypatch):
    monkeypatch.setattr(forecast_journal, "EPOCH_MEMBERS", 100)
    events = simulate_events("pairs", 3000)
    forged = [{"winner": 0, "loser": 1 + i % 19, "ts": 90_000 + 600 * i} for i in range(100)]
    streams = [events], [events + forged], [events + forged, retract_events(forged)]
    clean, forged_score, restored = (
        (scores := get_columns(solve_events(*stream))[0])[0] - scores.mean() for stream in streams
    )
    assert abs(restored - clean) < abs(forged_score - clean) / 2


def test_repeated_id_counts_once():
    events = [event | {"id": index} for index, event in enumerate(simulate_events("pairs", 300))]
    assert np.array_equal(*(get_columns(solve_events(*s)) for s in ([events, events], [events])))


def test_switching_keeps_the_counts_in_both_directions():
    events, static = simulate_events("pairs", 4000), create_boards(half_life=None)
    apply_events(static, events[:3000])
    before = static.build_snapshot("default")
    boards = LocalBoardSet.from_state(static.export_state(), ModelOptions(half_life="auto"))
    after = boards.build_snapshot("default")
    assert after.scores == pytest.approx(before.scores, abs=0.01)
    assert np.array_equal(after.comparisons, before.comparisons)
    for board_set in (static, boards):
        apply_events(board_set, events[3000:])
    restored = LocalBoardSet.from_state(boards.export_state(), ModelOptions())
    restored.solve_boards(restored.names)
    expected = static.build_snapshot("default").scores
    assert restored.build_snapshot("default").scores == pytest.approx(expected, abs=1e-4)


def test_other_boards_and_a_rebuilt_store_have_no_effect():
    events, options = simulate_events("slates", 600), SHAPES["slates"] | {"half_life": "auto"}
    dynamic = ModelOptions.from_values(**options, max_set_members=500)
    boards, static = LocalBoardSet(ModelOptions(), {"auto": dynamic}), create_boards(half_life=None)
    pairs = simulate_events("pairs", 600)
    for start in range(0, 600, 100):
        batch = [event | {"board": "auto"} for event in events[start : start + 100]]
        apply_events(boards, batch + pairs[start : start + 100])
    apply_events(static, pairs)
    snapshot = boards.build_snapshot("auto")
    assert snapshot.likelihood == "pairwise"
    assert np.array_equal(
        get_columns(snapshot), get_columns(solve_events(events, **SHAPES["slates"]))
    )
    expected = static.build_snapshot("default").scores
    assert boards.build_snapshot("default").scores == pytest.approx(expected, abs=1e-4)


def test_fit_sorts_a_file_by_time_and_reads_margins(tmp_path):
    rows = [
        f"2020-01-{day:02},{team},c,{goals},0"
        for day in range(1, 29)
        for team, goals in ("a5", "b1")
    ]
    rows = [row.replace("2020", "2021") if ",b," in row else row for row in rows]
    snapshots = []
    for ordered in (sorted(rows), rows[::-1]):
        path = tmp_path / "games.csv"
        path.write_text("\n".join(["date,home_team,away_team,home_score,away_score", *ordered]))
        snapshots.append(fit(path, half_life="auto", margin=True))
    assert np.array_equal(*(snapshot.get_scores("abc") for snapshot in snapshots))
    with_margin, without = snapshots[0], fit(path, half_life="auto")
    assert with_margin.compare("a", "b").gap > without.compare("a", "b").gap + 0.3


def test_extreme_values_leave_the_forecasts_finite():
    events = simulate_events("teams", 300)
    events[10]["weight"], events[20]["weight"] = 1e9, 1e-9
    events[30]["scores"], events[40]["features"] = [1e300, 0], {"x": [1e15, -1e15]}
    events[50]["ts"] = -1e10
    snapshot = solve_events(events, **SHAPES["teams"])
    assert np.abs(get_columns(snapshot)).max() < 20
    assert np.isfinite([*snapshot.se, snapshot.coefficients["x"].value]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("items", np.nan),
        ("board_indices", 7),
        ("event_codes", 99),
        ("epoch", -1),
        ("blends", np.inf),
    ],
)
def test_inconsistent_section_is_rejected(name, value, monkeypatch):
    monkeypatch.setattr(forecast_journal, "EPOCH_MEMBERS", 50)
    apply_events(boards := create_boards(), simulate_events("pairs", 100))
    state = boards.export_state()
    arrays = state.arrays | {
        f"forecast_{name}": np.full_like(state.arrays[f"forecast_{name}"], value)
    }
    with pytest.raises(InvalidStateError, match="forecast state"):
        LocalBoardSet.from_state(State(state.meta, arrays), boards["default"].options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margin": True}, 'margin needs half_life "auto"'),
        ({"half_life": "auto", "estimator": "asr"}, "needs estimator"),
        ({"half_life": "auto", "prior": 0}, "prior above 0"),
        ({"half_life": "often"}, 'or "auto"'),
    ],
)
def test_conflicting_options_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        Ranker(**options)


def test_event_without_time_is_rejected():
    with pytest.raises(EventError, match='needs a "ts"'):
        solve_events([{"winner": "a", "loser": "b"}])


def test_ray_is_rejected():
    settings = Settings.from_sources({"topic": "games", "half_life": "auto"}, {})
    with pytest.raises(OptionError, match='--ray cannot be used with half_life="auto"'):
        build_shard_config(settings)
