"""Seeded mixtures of features, teams, draws and no-choice, and their reference fits."""

import csv

import numpy as np

from tests import oracle
from tests.model.term_support import simulate_events


def generate_mixture(seed, count=300):
    """Return events, and the options that both `fit_model` and a board take for them."""
    rng = np.random.default_rng(seed)
    features = ["x", "y", "z"][: [2, 0, 3, 1, 0][seed % 5]]
    options = {
        "features": features,
        "tie_model": ["davidson", "half"][seed % 2],
        "no_choice": seed % 4 in (0, 3),
        "prior": [1.0, 0.05, 4.0][seed % 3],
    }
    events = simulate_events(seed, count, 14, features, 3, int(rng.integers(2, 5)))
    for event in events[::2] if options["no_choice"] else ():
        if "winner" in event:
            event["winner"] = None
    return events, options


def read_doubles(data):
    with open(data / "atp_doubles.csv", newline="") as file:
        rows = [list(row.values())[1:5] for row in csv.DictReader(file)]
    return [{"teams": [row[:2], row[2:]], "ranks": [1, 2]} for row in rows]


def fit_reference(reference_model, events, **options):
    """Return the reference's parameters, keyed as by `get_parameters`."""
    fit = reference_model.fit_model(events, **options)
    values = fit.scores | fit.coefficients
    names = {"no_choice": oracle.NO_CHOICE}
    return {(kind, names.get(name, name)): values[name] for kind, name in fit.parameters}
