"""Features and teams against arena-rank, scikit-learn, xlogit and openskill.

Every time covers the input's columns in memory to the result, after a warm-up call. An error is
the largest distance of a score or coefficient from a tightly converged, independent fit.
"""

import argparse
import math
import sys
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import expit

from benchmarks.harness import STALLED, get_data_directory, print_report, time_call
from streamrank import Ranker, fit

TARGET_ERROR = 1e-4
STYLE_FEATURES = ["length", "headers", "lists", "bold"]
MODEL_COUNT = 129


def simulate_votes(count):
    """Return winners, losers, whether each vote is a draw, and each feature's (count, 2) values."""
    rng = np.random.default_rng(0)
    scores, verbosity = rng.normal(0, [[0.6], [0.4]], (2, MODEL_COUNT))
    popularity = rng.lognormal(0, 1, MODEL_COUNT)
    models = rng.choice(MODEL_COUNT, (2 * count, 2), p=popularity / popularity.sum())
    models = models[models[:, 0] != models[:, 1]][:count]
    lengths = rng.lognormal(5.5 + verbosity[models], 0.6).round()
    values = np.array([lengths, *(rng.poisson(lengths / d) for d in (400, 80, 120))], float)
    gaps = scores[models] @ [1, -1] + compute_style_differences(values) @ [0.9, 0.1, 0.2, 0.1]
    is_swapped = rng.random(count) > expit(gaps)
    models[is_swapped], values[:, is_swapped] = (
        models[is_swapped, ::-1],
        values[:, is_swapped, ::-1],
    )
    return *np.ascontiguousarray(models.T), rng.random(count) < 0.3, values


def compute_style_differences(values):
    return ((values[..., 0] - values[..., 1]) / (values[..., 0] + values[..., 1] + 1)).T


def build_design(winners, losers, values):
    count = len(winners)
    entries = np.tile([1.0, -1.0], count), np.column_stack([winners, losers]).ravel()
    items = sp.csr_array((*entries, np.arange(0, 2 * count + 1, 2)), (count, MODEL_COUNT))
    return sp.hstack([items, sp.csr_array(compute_style_differences(values))], "csr")


def centre_estimate(scores, coefficients):
    return np.append(scores - np.mean(scores), coefficients)


def fit_votes_exactly(winners, losers, ties, values):
    design, estimate = build_design(winners, losers, values)[:, 1:], 0.0
    gaps = np.zeros(len(ties))
    for _ in range(7):
        p = expit(gaps)
        information = (design.T @ (design * (p * (1 - p))[:, None])).toarray()
        estimate += np.linalg.solve(information, design.T @ (1 - ties / 2 - p))
        gaps = design @ estimate
    return centre_estimate(np.append(0, estimate[: MODEL_COUNT - 1]), estimate[MODEL_COUNT - 1 :])


def fit_votes_with_streamrank(winners, losers, ties, values, tol):
    ranker = Ranker(prior=0, features=[f"{name}:relative" for name in STYLE_FEATURES])
    features = dict(zip(STYLE_FEATURES, values, strict=True))
    ranker.update_pairs(winners, losers, ties=ties, features=features)
    snapshot = ranker.solve(tol, with_se=True)
    scores = snapshot.scores[np.argsort(list(map(int, snapshot.items)))]
    return centre_estimate(scores, [snapshot.coefficients[name].value for name in STYLE_FEATURES])


def fit_votes_with_arena_rank(winners, losers, ties, values, tol):
    """Its L-BFGS is compiled anew for each data set, so its time includes that compilation."""
    import jax.numpy as jnp
    from arena_rank.models.contextual_bradley_terry import ContextualBradleyTerry
    from arena_rank.utils.data_utils import ContextualPairDataset

    differences = compute_style_differences(values)
    scales = differences.std(axis=0)
    columns = (
        np.column_stack([winners, losers]).astype(np.int32),
        1 - ties / 2,
        differences / scales,
    )
    arrays = map(jnp.asarray, (*columns, np.ones(len(ties))))
    model = ContextualBradleyTerry(MODEL_COUNT, len(scales), reg=0.0, ftol=tol**2, gtol=tol / 100)
    result = model.compute_ratings_and_cis(ContextualPairDataset(range(MODEL_COUNT), *arrays))
    result["rating_lower"].block_until_ready()
    return centre_estimate(np.asarray(model.params["ratings"]), result["coeffs"] / scales)


def fit_votes_with_scikit_learn(winners, losers, ties, values, tol, solver):
    """Fit a sparse design, with a draw as two rows of half weight, and add sandwich intervals."""
    from sklearn.linear_model import LogisticRegression

    design = build_design(winners, losers, values)[:, 1:]
    labels = np.arange(len(ties) + ties.sum()) < len(ties)
    weights = np.append(1 - ties / 2, np.full(ties.sum(), 0.5))
    model = LogisticRegression(C=np.inf, fit_intercept=False, solver=solver, tol=tol, max_iter=2000)
    (estimate,) = model.fit(sp.vstack([design, design[ties]]), labels, weights).coef_
    p = expit(design @ estimate)
    information, variance = (
        (design.T @ (design * terms[:, None])).toarray()
        for terms in (p * (1 - p), (1 - ties / 2 - p) ** 2)
    )
    inverse = np.linalg.inv(information)
    assert (inverse @ variance @ inverse).diagonal().min() > 0
    return centre_estimate(np.append(0, estimate[: MODEL_COUNT - 1]), estimate[MODEL_COUNT - 1 :])


def measure_fit(fit_model, expected, tolerances):
    """Return the seconds and error at the first of `tolerances` that reaches the target error."""
    for tolerance in tolerances:
        seconds, estimate = time_call(fit_model, tolerance)
        if (error := abs(estimate - expected).max()) <= TARGET_ERROR:
            break
    return seconds, error


def compare_fits(title, fits, expected):
    """Report each fit. `fits` maps a name to a function of the tolerance, and those to try."""
    runs = {}
    for name, (fit_model, tolerances) in fits.items():
        seconds, error = measure_fit(fit_model, expected, tolerances)
        runs[name + STALLED * bool(runs and error > TARGET_ERROR)] = [(seconds, error)]
    print_report(title, runs, TARGET_ERROR)


def benchmark_votes(count):
    votes, sample = simulate_votes(count), simulate_votes(20_000)
    fits = {
        "streamrank": (fit_votes_with_streamrank, [TARGET_ERROR]),
        "arena-rank": (fit_votes_with_arena_rank, [1e-6, 1e-7]),
    }
    for solver, tolerances in (("lbfgs", [1e-7, 1e-9]), ("newton-cholesky", [1e-4, 1e-6])):
        fit_model = partial(fit_votes_with_scikit_learn, solver=solver)
        fits[f"scikit-learn, {solver}"] = fit_model, tolerances
    for fit_model, _ in fits.values():
        fit_model(*sample, 1e-2)
    fits = {name: (partial(f, *votes), tolerances) for name, (f, tolerances) in fits.items()}
    compare_fits(f"Style control with intervals, {count:,} votes", fits, fit_votes_exactly(*votes))


def fit_choices_with_streamrank(table, tol):
    snapshot = fit(table, prior=0, features=["time", "cost"], tol=tol)
    scores = dict(zip(snapshot.items, snapshot.scores, strict=True))
    coefficients = [snapshot.coefficients[name].value for name in ("time", "cost")]
    return np.array([scores["car"] - scores["sm"], scores["train"] - scores["sm"], *coefficients])


def fit_choices_with_xlogit(table, tol):
    from xlogit import MultinomialLogit

    model, names = MultinomialLogit(), ["car", "train", "time", "cost"]
    columns = {"alts": table["item"], "ids": table["group"], "avail": table["available"]}
    model.fit(table[names], table["chosen"], names, **columns, tol_opts={"ftol": tol}, verbose=0)
    return model.coeff_


def repeat_choices(table, repeats):
    repeated = pd.concat([table] * repeats, ignore_index=True)
    repeated["group"] += np.repeat(np.arange(repeats), len(table)) * (table["group"].max() + 1)
    return repeated


def benchmark_choices(count):
    table = pd.read_csv(get_data_directory() / "swissmetro.csv").drop(columns="respondent")
    # xlogit needs a row for every alternative of every choice, and a column for each constant.
    keys = ["group", "item"]
    index = pd.MultiIndex.from_product([sorted(set(table[key])) for key in keys], names=keys)
    padded = table.assign(available=1).set_index(keys).reindex(index, fill_value=0).reset_index()
    padded = padded.assign(**{name: (padded["item"] == name) * 1.0 for name in ("car", "train")})
    padded["item"] = pd.factorize(padded["item"])[0]
    expected = fit_choices_with_xlogit(padded, 1e-14)
    fit_choices_with_streamrank(table, TARGET_ERROR)
    repeats = math.ceil(count / table["group"].nunique())
    tables = repeat_choices(table, repeats), repeat_choices(padded, repeats)
    fits = {
        "streamrank": (partial(fit_choices_with_streamrank, tables[0]), [TARGET_ERROR]),
        "xlogit": (partial(fit_choices_with_xlogit, tables[1]), [1e-2, 1e-6, 1e-10]),
    }
    compare_fits(f"swissmetro with standard errors, {repeats} times", fits, expected)


def rate_games_with_streamrank(games):
    ranker = Ranker()
    ranker.update_columns(teams=games.reshape(-1, 2, 5), ranks=np.tile([1, 2], (len(games), 1)))
    snapshot = ranker.solve(TARGET_ERROR)
    assert snapshot.convergence.converged
    return dict(zip(map(int, snapshot.items), snapshot.scores, strict=True))


def rate_games_with_openskill(games, model, ratings):
    for game in games:
        players = [ratings[player] for player in game]
        winners, losers = model.rate([players[:5], players[5:]])
        for player, rating in zip(game, winners + losers, strict=True):
            ratings[player] = rating
    return ratings


def benchmark_games(count, peer_count):
    from openskill.models import PlackettLuce

    rng, player_count = np.random.default_rng(0), max(count // 10, 100)
    skills, games = (
        rng.normal(0, 0.5, player_count),
        rng.integers(player_count, size=(2 * count, 10)),
    )
    games = games[np.diff(np.sort(games), axis=1).all(axis=1)][:count]
    is_swapped = rng.random(count) > expit(skills[games] @ np.repeat([1, -1], 5))
    games[is_swapped] = games[is_swapped, ::-1]
    rate_games_with_streamrank(games[:1000])
    seconds, scores = time_call(rate_games_with_streamrank, games)
    peer_games = games[:peer_count].tolist()
    model = PlackettLuce()
    ratings = [model.rating() for _ in range(player_count)]  # untimed, since it does not scale
    peer_seconds, _ = time_call(rate_games_with_openskill, peer_games, model, ratings)
    peer_seconds *= count / len(peer_games)
    correlation = np.corrcoef(skills[list(scores)], list(scores.values()))[0, 1]
    print(f"\n{count:,} games of 5 against 5 among {player_count:,} players")
    print(f"  streamrank, converged {seconds:8.2f} s   correlation with skill {correlation:.3f}")
    print(f"  openskill, one pass   {peer_seconds:8.2f} s   {peer_seconds / seconds:.1f}x", end="")
    print(f" (extrapolated from {len(peer_games):,} games)" if len(peer_games) < count else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument(
        "--openskill-games", type=int, default=200_000, help="time this many, and extrapolate"
    )
    parser.add_argument("--only", choices=["votes", "choices", "games"])
    parser.add_argument("--peer-directories", nargs="*", default=[], help="appended to sys.path")
    arguments = parser.parse_args()
    sys.path += arguments.peer_directories
    benchmarks = {
        "votes": benchmark_votes,
        "choices": benchmark_choices,
        "games": partial(benchmark_games, peer_count=arguments.openskill_games),
    }
    for name in [arguments.only] if arguments.only else benchmarks:
        benchmarks[name](arguments.events)


if __name__ == "__main__":
    main()
