"""The paper's algorithms through the public API: options, warm starts, traces and error bounds."""

import csv
import json
import pickle

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.paper.runs import CountedEvents
from streamrank import DisconnectedError, Ranker, fit
from streamrank.cli import main
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions
from streamrank.config.settings import Settings
from streamrank.model.paper.certificate import ErrorCertificate
from tests import graphs, oracle
from tests.pipeline.driver import TaskDriver, generate_games

SOLVERS = ["power", "rc", "lsr", "message-passing"]
parametrize_solver = pytest.mark.parametrize("solver", SOLVERS)
PAIRS = [
    {"winner": winner, "loser": loser} for winner, loser in ["ab", "ab", "bc", "ca", "cd", "db"]
]


def create_ranker(events, **options):
    ranker = Ranker(**options)
    ranker.update(events)
    return ranker


@pytest.mark.parametrize("graph", graphs.HARD_GRAPHS)
def test_the_reported_error_is_never_below_the_true_one_on_hard_graphs(graph):
    reports = []
    for seed, prior in enumerate([1.0, 0.01 if graph is graphs.generate_disconnected else 0.0]):
        events = graph(np.random.default_rng(seed))
        expected = oracle.fit_scores(events, "asr", prior)
        for solver in (
            s for s in SOLVERS if s != "rc" or graph is not graphs.generate_ranking_clusters
        ):
            ranker = create_ranker(events, solver=solver, prior=prior)
            for tol in (1e-2, 1e-6):
                snapshot = ranker.solve(tol, max_iterations=600)
                error = oracle.compute_max_error(snapshot, expected)
                reports.append((snapshot.convergence, error, tol))
    for report, error, tol in reports:
        assert report.converged == (report.error <= tol)
        assert error <= report.error + 1e-12


@pytest.mark.parametrize(
    "graph", [g for g in graphs.HARD_GRAPHS if g is not graphs.generate_disconnected]
)
def test_the_error_bound_holds_for_any_perturbation_of_the_weights(graph):
    rng = np.random.default_rng(3)
    events = graph(rng)
    counted, expected = CountedEvents(events), oracle.fit_scores(events, "asr", 0)
    true_weights = np.exp([expected[item] for item in counted.items])
    certificate, size = ErrorCertificate(counted.graph, true_weights), len(true_weights)
    assert certificate.compute_bound(true_weights) < 1e-5
    # Shifting one whole cluster, or adding a linear trend, barely changes the step size.
    cluster = np.array([item.startswith("0") for item in counted.items])
    for shape in (cluster, np.linspace(0, 1, size), rng.normal(size=size), np.eye(size)[1]):
        shift = 1e-6 * shape
        bound = certificate.compute_bound(true_weights * np.exp(shift))
        assert bound >= 0.999 * np.ptp(shift)


@parametrize_solver
def test_a_small_step_across_a_sparse_cut_is_not_reported_as_converged(solver):
    large_ties = [{"items": pair, "tie": True, "weight": 1e12} for pair in (["a", "b"], ["c", "d"])]
    bridge = [{"winner": "a", "loser": "c", "weight": 9}, {"winner": "c", "loser": "a"}]
    ranker = create_ranker(large_ties + bridge, solver=solver, prior=0)
    report = ranker.solve(max_iterations=300).convergence
    assert report.residual < 1e-10
    assert not report.converged and report.error >= np.log(9)


@parametrize_solver
def test_the_trace_has_a_report_per_iteration_and_resumes_after_a_pause(solver):
    ranker = create_ranker(PAIRS, solver=solver)
    paused, snapshot = ranker.solve(max_iterations=3), ranker.solve()
    assert snapshot.estimator == "asr" and not paused.convergence.converged
    total = 3 + snapshot.convergence.iterations
    assert [report.iterations for report in snapshot.trace] == list(range(1, total + 1))
    assert [report.converged for report in snapshot.trace] == [False] * (total - 1) + [True]
    assert snapshot.trace == create_ranker(PAIRS, solver=solver).solve().trace


@parametrize_solver
def test_a_solve_starts_from_the_last_scores_and_includes_new_events(solver):
    ranker = create_ranker(PAIRS, solver=solver)
    ranker.solve(tol=1e-9)
    ranker = pickle.loads(pickle.dumps(ranker))
    assert ranker.solve().convergence.iterations == 1
    new_events = [{"winner": "e", "loser": "a"}, {"winner": "x", "loser": "y"}]
    for event in new_events:
        ranker.solve(max_iterations=1)
        ranker.update([event])
    expected = oracle.fit_scores(PAIRS + new_events, "asr")
    assert oracle.compute_max_error(ranker.solve(), expected) < 1e-5


@parametrize_solver
def test_the_prior_does_not_decay_with_the_counts(solver):
    timestamped = [{**event, "ts": 1000 + 10 * day} for day, event in enumerate(PAIRS)]
    decayed = [{**event, "weight": 2.0 ** (day - 5)} for day, event in enumerate(PAIRS)]
    snapshot = fit(timestamped, solver=solver, half_life=10)
    assert oracle.compute_max_error(snapshot, oracle.fit_scores(decayed, "asr")) < 1e-5


@parametrize_solver
def test_a_board_whose_events_were_all_retracted_is_empty(solver):
    ranker = create_ranker(PAIRS, solver=solver)
    ranker.solve(max_iterations=1)
    ranker.update([{**event, "retract": True} for event in PAIRS])
    snapshot = ranker.solve()
    assert not len(snapshot) and snapshot.convergence.converged


@parametrize_solver
def test_with_no_prior_an_unbeaten_item_is_named(solver):
    with pytest.raises(DisconnectedError, match="'champion'"):
        fit([*PAIRS, {"winner": "champion", "loser": "a"}], solver=solver, prior=0)


def test_rc_rejects_larger_sets():
    with pytest.raises(OptionError, match=r'pairs only.*set of 3.*"lsr"'):
        fit([{"ranking": ["a", "b", "c"]}], solver="rc")


@pytest.mark.parametrize(
    "conflict", [{"estimator": "asr-mle"}, {"position_bias": True}, {"prior": "auto"}]
)
def test_options_that_need_the_default_solver_are_rejected(conflict):
    with pytest.raises(OptionError, match=f"{next(iter(conflict))}.* needs the default solver"):
        Ranker(solver="power", **conflict)


def test_the_service_accepts_only_algorithm_1():
    Settings.from_sources({"solver": "power"}, {}).validate_for_service()
    for solver in SOLVERS[1:]:
        with pytest.raises(OptionError, match=f'service cannot run with solver "{solver}"'):
            Settings.from_sources({"solver": solver}, {}).validate_for_service()


def test_a_stream_solved_by_algorithm_1_converges_to_the_estimate():
    driver, events = TaskDriver(model=ModelOptions(solver="power")), generate_games(300, 20)
    for start in range(0, 300, 50):
        driver.ingest_values(events[start : start + 50])
        driver.publish_slice()
    driver.run_until_idle()
    assert oracle.compute_max_error(driver.read_weights(), oracle.fit_scores(events, "asr")) < 1e-5


@parametrize_solver
def test_fit_accepts_a_solver_and_writes_its_trace(solver, tmp_path):
    path, trace = tmp_path / "games.jsonl", tmp_path / "trace.csv"
    path.write_text("\n".join(map(json.dumps, PAIRS)))
    flags = ["--solver", solver, "--trace", str(trace), "--format", "json"]
    output = json.loads(CliRunner().invoke(main, ["fit", str(path), *flags]).stdout)
    scores = {row["item"]: row["score"] for row in output["items"]}
    assert scores == pytest.approx(oracle.fit_scores(PAIRS, "asr"), abs=1e-5)
    errors = [float(row["error"]) for row in csv.DictReader(trace.read_text().splitlines())]
    assert len(errors) == output["convergence"]["iterations"]
    assert errors[-1] <= 1e-6 < errors[-2]
