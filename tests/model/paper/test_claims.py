"""The paper's propositions, lemma, examples and figures."""

from itertools import islice

import numpy as np
import pytest

from benchmarks.paper import real, synthetic
from benchmarks.paper.runs import ASR, DEFAULT, CountedEvents
from streamrank import Ranker, diagnose
from streamrank.model.paper import algorithms
from tests import graphs, oracle
from tests.model.paper import support


def compute_solver_gaps(events):
    """Compute the gaps of the solvers' transition matrices: Algorithm 1's and RC's."""
    graph = CountedEvents(events).graph
    divisors = graph.degrees, algorithms.compute_rc_divisors(graph)
    matrices = [algorithms.build_transition_matrix(graph, divisor) for divisor in divisors]
    return [support.compute_gap(matrix.toarray()) for matrix in matrices]


def compute_diagnosis_gaps(events):
    diagnosis = diagnose(events, prior=0)
    assert diagnosis.gaps_settled
    return [diagnosis.asr_gap, diagnosis.baseline_gap]


parametrize_gaps = pytest.mark.parametrize(
    "compute_gaps", [compute_solver_gaps, compute_diagnosis_gaps]
)


@pytest.mark.parametrize("prior", [0, 0.25])
@pytest.mark.parametrize("solver", ["accelerated", "power", "rc", "lsr", "message-passing"])
def test_proposition_1_every_solver_gives_one_estimate(solver, prior):
    events = graphs.generate_mixed_events(np.random.default_rng(0), 1000)
    if solver == "rc":
        events = [event for event in events if "loser" in event or len(event.get("items", "")) == 2]
    ranker = Ranker(solver=solver, estimator="asr", prior=prior)
    ranker.update(events)
    snapshot = ranker.solve(tol=1e-10)
    assert snapshot.convergence.converged
    assert oracle.compute_max_error(snapshot, oracle.fit_scores(events, "asr", prior)) < 1e-9


@pytest.mark.parametrize("size", [2, 4])
def test_algorithms_1_and_2_step_as_the_paper_writes_them(size):
    rng = np.random.default_rng(size)
    sets, weights = support.sample_connected_sets(rng, 12, size), rng.random(12)
    matrix, _, _, set_counts = support.build_dense_chains(sets, weights)
    counted = CountedEvents(support.make_exact_events(sets, weights))
    order, distribution = list(map(int, counted.items)), np.full(12, 1 / 12)
    methods = algorithms.iterate_power_method, algorithms.iterate_message_passing
    for _, *iterates in zip(
        range(8), *(m(counted.graph, 1 / set_counts[order]) for m in methods), strict=False
    ):
        distribution = matrix.T @ distribution
        expected = (distribution / set_counts)[order]
        for actual in iterates:
            assert actual / actual.sum() == pytest.approx(expected / expected.sum(), rel=1e-12)


@pytest.mark.parametrize("options", [{"prior": 0}, {"prior": 2}, {"prior": 0, "set_prior": 0.2}])
def test_lemma_2_message_passing_is_the_power_method_iteration_for_iteration(options):
    rankers = [Ranker(solver=solver, **options) for solver in ("power", "message-passing")]
    for ranker in rankers:
        ranker.update(graphs.generate_mixed_events(np.random.default_rng(1)))
    for _ in range(10):
        power, passing = (ranker.solve(max_iterations=1) for ranker in rankers)
        assert power.convergence.residual > 1e-7
        assert oracle.compute_max_error(passing, power) < 1e-12


def test_lemma_2_fails_from_the_uniform_distribution():
    graph = CountedEvents(graphs.generate_mixed_events(np.random.default_rng(1))).graph
    power = next(algorithms.iterate_power_method(graph, 1 / graph.degrees))
    passing = next(algorithms.iterate_message_passing(graph, np.ones(graph.size)))
    assert synthetic.compute_l1_distance(power, passing) > 1e-3


@parametrize_gaps
@pytest.mark.parametrize("seed", range(5))
def test_proposition_2_the_degree_ratio_bounds_the_ratio_of_the_gaps(compute_gaps, seed):
    rng = np.random.default_rng(seed)
    item_count = int(rng.integers(5, 60))
    sets, weights = support.sample_connected_sets(rng, item_count, 2), rng.random(item_count)
    *matrices, _, set_counts = support.build_dense_chains(sets, weights)
    asr, rc = compute_gaps(support.make_exact_events(sets, weights))
    assert [asr, rc] == pytest.approx(list(map(support.compute_gap, matrices)), rel=1e-4)
    assert set_counts.min() / set_counts.max() * asr <= rc <= asr


EXAMPLE_1 = support.make_exact_events([(0, 1), (0, 2)], [1 / 2, 1 / 4, 1 / 4])


@parametrize_gaps
def test_example_1_asr_has_twice_the_gap(compute_gaps):
    assert compute_gaps(EXAMPLE_1) == pytest.approx([2 / 3, 1 / 3], rel=1e-5)


def test_example_1_is_periodic_under_lsr_until_damped():
    graph, start = CountedEvents(EXAMPLE_1).graph, np.ones(3)
    first, second, third = islice(algorithms.iterate_luce_spectral(graph, start, damping=0), 3)
    assert third == pytest.approx(first) and second != pytest.approx(first)
    ranker = Ranker(solver="lsr", prior=0)
    ranker.update(EXAMPLE_1)
    snapshot = ranker.solve()
    assert snapshot.convergence.converged
    assert snapshot.weights == pytest.approx([1 / 2, 1 / 4, 1 / 4], abs=1e-6)


@parametrize_gaps
@pytest.mark.parametrize("item_count", [3, 10, 100])
def test_examples_2_and_3_a_star_has_gap_one_half_and_n_minus_1_times_rc(compute_gaps, item_count):
    star = [(0, leaf) for leaf in range(1, item_count)]
    asr, rc = compute_gaps(support.make_uniform_events(star))
    assert asr == pytest.approx(1 / 2, rel=1e-5)
    assert asr == pytest.approx((item_count - 1) * rc, rel=1e-5)


@pytest.mark.parametrize(("topology", "size"), synthetic.PANELS)
def test_figure_1_asr_converges_faster_than_the_baseline(topology, size):
    asr, baseline, _ = synthetic.compute_figure_1(topology, size, trials=3).values()
    assert (asr.iterations * (10 if topology == "star" else 1) < baseline.iterations).all()
    stop = asr.iterations.min()
    assert asr.errors[stop] < baseline.errors[stop]


def test_theorem_1_error_falls_as_the_root_of_the_comparisons():
    comparison_counts = [100, 3_000, 100_000]
    for errors in synthetic.compute_error_by_comparisons(2, comparison_counts, trials=1).values():
        assert synthetic.fit_slope(comparison_counts, errors) == pytest.approx(-1 / 2, abs=0.03)


@pytest.mark.parametrize(
    ("name", "published"), [("sfwork", (6, 3, 6, 12, 4.3)), ("sfshop", (8, 4, 8, 10, 1.9))]
)
def test_table_1_matches_and_asr_converges_before_lsr_in_figure_2(data, name, published):
    events = real.load_events(data, name)
    graph = CountedEvents(events).graph
    assert real.compute_table_1(graph) == pytest.approx(published, abs=0.05)
    marks, curves = real.compute_figure_2(events, graph, 60)
    asr, lsr = (
        real.find_convergence_iteration(marks, curves[m], curves[DEFAULT][-1]) for m in (ASR, "LSR")
    )
    assert asr < lsr


def test_the_reproduction_command_prints_its_tables_and_draws_its_plots(tmp_path, capsys):
    from benchmarks.paper.__main__ import main

    main(["--trials", "1", "--only", "synthetic", "--out", str(tmp_path)])
    assert "| star, m = 5 |" in capsys.readouterr().out
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"] * 2
