import math

import numpy as np
import orjson
import pytest
from click.testing import CliRunner

from streamrank import EventError, diagnose
from streamrank.cli import main
from streamrank.common.errors import OptionError
from tests import graphs
from tests.model.paper import support


def make_round_robin(names, weight=1):
    pairs = [(winner, loser) for winner in names for loser in names if winner != loser]
    return [{"winner": winner, "loser": loser, "weight": weight} for winner, loser in pairs]


@pytest.mark.parametrize("item_count", [6, 21, 80])
def test_gaps_of_larger_sets_are_those_of_the_dense_chains(item_count):
    rng = np.random.default_rng(item_count)
    sets, weights = support.sample_connected_sets(rng, item_count, 4), rng.random(item_count)
    asr, _, lsr, set_counts = support.build_dense_chains(sets, weights)
    diagnosis = diagnose(support.make_exact_events(sets, weights), prior=0)
    assert (diagnosis.baseline, diagnosis.sets, diagnosis.gaps_settled) == ("LSR", len(sets), True)
    expected = [support.compute_gap(asr), support.compute_gap(lsr)]
    assert [diagnosis.asr_gap, diagnosis.baseline_gap] == pytest.approx(expected, rel=1e-3)
    assert diagnosis.degree_ratio == pytest.approx(set_counts.max() / set_counts.min())


def test_a_long_ring_has_its_known_gap_and_is_cut_in_half():
    n = 600
    diagnosis = diagnose(support.make_uniform_events([(i, (i + 1) % n) for i in range(n)]))
    assert diagnosis.gaps_settled
    assert diagnosis.asr_gap == pytest.approx((1 - math.cos(2 * math.pi / n)) / 2, rel=1e-3)
    assert (len(diagnosis.cut.items), diagnosis.cut.crossing) == (n / 2, pytest.approx(2))


@pytest.mark.parametrize(("comparisons", "vacuous"), [(1e3, True), (1e12, False)])
def test_the_bound_on_a_star_is_the_theorems_formula(comparisons, vacuous):
    # With equal weights: μ = 1/2, d_min = 1, d_avg = 2(n − 1)/n and w_min = 1/n.
    n = 30
    star = [(0, leaf) for leaf in range(1, n)]
    diagnosis = diagnose(support.make_uniform_events(star, comparisons))
    kappa, skew = math.log(2 * (n - 1)), 2 * (n - 1) / n
    other_factors = kappa * skew / (1 / 2) * math.sqrt(math.log(n) / comparisons)
    constant = diagnosis.bound.value / other_factors
    assert 3 * n ** (-(constant**2 - 50) / 25) == pytest.approx(0.05, rel=1e-3)
    assert diagnosis.bound.plays_needed == pytest.approx(comparisons * diagnosis.bound.value**2)
    assert not diagnosis.bound.broken
    assert diagnosis.bound.vacuous == vacuous == ("vacuous" in str(diagnosis))


@pytest.mark.parametrize(
    ("extra", "broken"),
    [
        (make_round_robin("xy"), "not connected"),
        ([{"winner": "a", "loser": "x", "weight": 2}], "some weights would be 0"),
        ([{"items": ["a", "b", "c"], "winner": "a", "weight": 2}], "differ in size (2 to 3)"),
        ([{"items": ["b", "a"], "tie": True}], "equally often (2 to 3 times)"),
    ],
)
def test_each_violated_assumption_is_reported(extra, broken):
    diagnosis = diagnose(make_round_robin("abcd") + extra)
    (reason,) = diagnosis.bound.broken
    assert broken in reason and "does not apply" in str(diagnosis)


def test_components_cuts_and_rarely_compared_items_are_reported():
    large_cluster, small_cluster = [f"l{i}" for i in range(30)], ["p", "q", "r", "s"]
    events = make_round_robin(large_cluster) + make_round_robin(small_cluster, 10)
    events += make_round_robin("xy")
    events += [{"winner": "l0", "loser": "p", "weight": 3}, {"winner": "l1", "loser": "novice"}]
    diagnosis = diagnose(events)
    assert (diagnosis.items, diagnosis.components, diagnosis.largest_component) == (37, 2, 35)
    assert (diagnosis.strongly_connected, diagnosis.comparisons) == (30, 870 + 120 + 2 + 4)
    cut = diagnosis.cut
    assert (set(cut.items), cut.crossing, cut.comparisons) == ({*small_cluster}, 3, 123)
    disconnected, sparsest_cut, winless, least_compared = diagnosis.weaknesses
    assert "'x', 'y'" in disconnected and "'novice'" in least_compared
    assert "around 'p', " in sparsest_cut and "only 3 of" in sparsest_cut
    assert winless.startswith("Never won") and "'novice'" in winless


@pytest.mark.parametrize("graph", graphs.HARD_GRAPHS)
def test_gaps_converge_on_hard_graphs(graph):
    diagnosis = diagnose(graph(np.random.default_rng(0)))
    assert diagnosis.gaps_settled and 0 < diagnosis.asr_gap <= 1


def test_a_gap_too_small_to_measure_is_given_as_a_limit():
    clusters = make_round_robin("ab", 1e15) + make_round_robin("cd", 1e15)
    diagnosis = diagnose(clusters + make_round_robin("ac"))
    assert not diagnosis.gaps_settled and "at most 1e-13" in str(diagnosis)


def test_diagnosis_uses_decayed_counts():
    events = [{"winner": "a", "loser": "b", "ts": ts} for ts in (1000, 1010)]
    events.append({"winner": "gone", "loser": "a", "ts": 1})
    diagnosis = diagnose(events, half_life=10)
    assert (diagnosis.items, diagnosis.comparisons, diagnosis.asr_gap) == pytest.approx((2, 1.5, 1))


def test_no_choice_is_an_item_with_a_name():
    diagnosis = diagnose([{"items": ["a", "b"], "winner": "a"}], no_choice=True)
    assert diagnosis.items == 3 and "(no choice)" in str(diagnosis)


def test_an_ambiguous_or_empty_board_is_rejected():
    events = [*make_round_robin("ab"), {"item": "a", "hidden": True, "board": "bare"}]
    with pytest.raises(OptionError, match="pick one with board="):
        diagnose(events)
    with pytest.raises(EventError, match="no comparisons"):
        diagnose(events, board="bare")


def test_tennis_gaps_converge_and_satisfy_proposition_2(data):
    diagnosis = diagnose(data / "tennis.jsonl.gz")
    assert (diagnosis.items, diagnosis.comparisons) == (28_493, 912_526)
    assert diagnosis.gaps_settled and diagnosis.bound.vacuous
    assert diagnosis.asr_gap / diagnosis.degree_ratio <= diagnosis.baseline_gap <= diagnosis.asr_gap


def test_the_command_reports_every_board_and_escapes_control_characters(tmp_path):
    events = [*make_round_robin("abc"), {"winner": "\x1b[2J", "loser": "y", "board": "other"}]
    (path := tmp_path / "games.jsonl").write_bytes(b"\n".join(map(orjson.dumps, events)))
    text = CliRunner().invoke(main, ["diagnose", str(path)], color=True)
    assert text.exit_code == 0 and "Board 'default'" in text.output and "[2J" in text.output
    assert "\x1b" not in text.output
    result = CliRunner().invoke(main, ["diagnose", str(path), "--format", "json"])
    default, loser = map(orjson.loads, result.stdout.splitlines())
    assert default["asr_gap"] == pytest.approx(3 / 4) and loser["bound"]["vacuous"]
