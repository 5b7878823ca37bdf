"""Fuzz target that compares the decoder and boards with the reference model on random records."""

import json
from collections import defaultdict
from itertools import pairwise
from unittest.mock import patch

import numpy as np

from streamrank.boards import LocalBoardSet
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.formats.json_events import decode_records
from tests.fuzz.model import DRAW, ReferenceModel, parse_record

NOW = 1.8e9
FIELDS = "winner loser items ranking tie item hidden retract id board weight ts other".split()  # noqa: SIM905
FIELDS += ["teams", "ranks", "scores", "features", "slots"]
EDGE_VALUES = [
    *(None, True, False, "", "7", 7, "007", 7.0, -1, 0, 2**64 - 1, 2**64, -(2**63), 1e15, 1.1e15),
    *(1e-300, 5e-324, 1e308, -1e308, "a\0", "\0", "é" * 512, "é" * 513, "\ud800", "😀", "²"),
    *([], [[]], [[["a"]]], ["a", "a"], ["a", None], [1, "1"], {}, {"winner": "a"}, "default"),
    *(NOW + 86400, NOW + 86401, NOW * 1000, str(int(NOW)), "20260101", "2026-01-01T00:00+05:00"),
    *("0001-01-01", "0001-01-01T00:00+01:00", "9999-12-31", "yesterday", -6e10, "9" * 400),
]
JSON_FRAGMENTS = [*(bytes([byte]) for byte in b'"\\{}[],:0-e \xff\0'), b"NaN", b"1e999", b"\\ud83d"]
BOARDS = {
    "decaying": {"half_life": "1h"},
    "slates": {"no_choice": True, "position_bias": True, "prior": "auto", "half_life": "30d"},
    "paper": {"estimator": "asr", "set_prior": 0.5, "no_choice": True},
    "biased": {"position_bias": True},
    "arena": {"features": "x,y:relative", "tie_model": "davidson"},
    "chess": {"tie_model": "davidson", "position_bias": True, "half_life": "1d"},
    "shop": {"features": "y", "no_choice": True, "position_bias": True, "half_life": "30d"},
}
OPTIONS = ModelOptions.from_values()
OVERRIDES = {name: ModelOptions.from_values(**options) for name, options in BOARDS.items()}


def create_valid_event(rng, now=NOW):
    size = rng.choices([2, 3, 6, 22, 140], [500, 250, 200, 47, 3])[0]
    items = [rng.choice([n, str(n)]) for n in rng.sample(range(size + rng.choice([2, 200])), size)]
    ranks, rest = [], rng.sample(items, size)
    while rest:
        width = rng.choice([1, 1, 2, 3])
        ranks.append(rest[:width] if width > 1 else rest[0])
        rest = rest[width:]
    bounds = [0, *sorted(rng.sample(range(1, size), min(rng.choice([1, 1, 2, 5]), size - 1))), size]
    teams = [items[start:end] for start, end in pairwise(bounds)]
    numbers = rng.choice(["ranks", "scores"])
    shapes = [
        {"teams": teams, numbers: rng.choices([1, 2, 2.5], k=len(teams))},
        rng.choice(
            [
                {"teams": teams, "tie": True},
                {"items": items, numbers: rng.choices([-1, 0, 7], k=size)},
            ]
        ),
        {"winner": items[0], "loser": items[1]},
        {"winner": items[0], "loser": items[1]},
        {"items": items, "winner": rng.choice([ranks[0], ranks[0], None])},
        {"items": items, "tie": True},
        {"ranking": ranks},
        {"ranking": ranks[:2], "items": items},
        {"item": items[0], "hidden": rng.random() < 0.5},
    ]
    event = rng.choice(shapes)
    side_count = 2 if "loser" in event else len(event.get("teams", items))
    boards = rng.choices([*BOARDS, 1, 2], k=3)
    optional = {
        "board": (0.8, rng.choice([*boards, boards[:2], boards])),
        "features": (0.9, {name: rng.choices([0, 1, 0.25, 300], k=side_count) for name in "xy"}),
        "slots": (0.1, rng.choices([1, 2, 5, 500], k=side_count)),
        "weight": (0.3, 10 ** rng.uniform(-3, 3)),
        "ts": (0.5, now - 10 ** rng.uniform(0, 6)),
        "id": (0.2, rng.randrange(30)),
        "retract": (0.1, True),
    }
    return event | {key: value for key, (rate, value) in optional.items() if rng.random() < rate}


def create_mutated_event(rng, now):
    event = create_valid_event(rng, now)
    for _ in range(rng.choice([0, 0, 1, 1, 3])):
        field = rng.choice(rng.choice([FIELDS, list(event) or FIELDS]))
        if rng.random() < 0.15:
            event.pop(field, None)
        elif rng.random() < 0.15:
            event |= create_valid_event(rng, now)
        else:
            event[field] = mutate_value(rng, event.get(field))
    return event


def mutate_value(rng, value):
    if not value or not isinstance(value, list | dict) or rng.random() < 0.3:
        return rng.choice(EDGE_VALUES)
    if isinstance(value, dict):
        key = rng.choice(list(value))
        return value | {key: mutate_value(rng, value[key])}
    if rng.random() < 0.3:
        return [*value[:-1], mutate_value(rng, value[-1])]
    return [*value, rng.choice([*EDGE_VALUES, *value * 8])][rng.randrange(2) :]


def create_record(rng, now):
    draw = rng.random()
    if draw < 0.001:
        depth = rng.choice([300, 5000])
        return b'[{"winner":1,"loser":2},{"items":%s}]' % (b"[" * depth + b"]" * depth)
    if draw < 0.002:
        return json.dumps({"ranking": list(range(708)), "board": "paper"}).encode()  # > MAX_PAIRS
    if draw < 0.1:
        events = [create_mutated_event(rng, now) for _ in range(rng.randrange(5))]
        content = [rng.choice([event] * 200 + EDGE_VALUES) for event in events]
    else:
        content = create_mutated_event(rng, now)
    value = bytearray(json.dumps(content).encode())
    while rng.random() < 0.1:
        offset = rng.randrange(len(value) + 1)
        value[offset : offset + rng.choice([0, 1, 1, 999])] = rng.choice([b"", *JSON_FRAGMENTS])
    return bytes(value)


def get_stored_counts(boards: LocalBoardSet):
    state, totals = boards.export_state(), defaultdict(float)
    saved, names = state.arrays, json.loads(state.arrays["item_ids"].tobytes())

    def get_board(item):
        return boards[state.meta["boards"][saved["item_boards"][item]]]

    def describe_side(members, values=()):
        feature_count = len(get_board(members[0]).options.features)
        return frozenset(names[member] for member in members), tuple(values[:feature_count])

    def add_count(winner, members, count):
        board, sides = get_board(winner), frozenset(describe_side([item]) for item in members)
        totals[board.name, describe_side([winner]), sides] += count * board.scale

    for row, (start, end) in enumerate(pairwise(saved.get("general_starts", ()))):
        bounds = pairwise(saved["general_member_starts"][start : end + 1])
        teams = [saved["general_members"][first:last] for first, last in bounds]
        sides = list(map(describe_side, teams, saved["general_features"][start:end].tolist()))
        counts = dict(zip(sides, saved["general_wins"][start:end], strict=True))
        counts[DRAW] = saved["general_draws"][row] * saved["general_has_draw"][row]
        board = get_board(teams[0][0])
        for winner, count in counts.items():
            if count:
                totals[board.name, winner, frozenset(sides)] += count * board.scale

    pairs = zip(saved["winners"], saved["losers"], saved["pair_wins"], strict=True)
    for winner, loser, count in pairs:
        add_count(winner, (winner, loser), count)
    for start, end in zip(saved["starts"], saved["starts"][1:], strict=False):
        members = saved["members"][start:end].tolist()
        offsets = saved["opponent_offsets"][start:end].tolist() or [0] * len(members)
        for winner, count, offset in zip(
            members, saved["set_wins"][start:end], offsets, strict=True
        ):
            if count:
                add_count(winner, [winner, *members[offset:]], count)
    return totals


def apply_and_check(boards: LocalBoardSet, model, values, max_time, outcomes):
    """Apply `values` to both, and check each outcome. The model does not predict size limits."""
    expected = iter([event for value in values for event in parse_record(value)])
    for decoded in decode_records(values, np.full(len(values), max_time), True):
        applied = boards.apply_events(decoded.events)
        rejected = {rejection.index: rejection for rejection in applied.rejections}
        assert len(rejected) == len(applied.rejections)
        results = []
        for index in range(len(decoded.events)):
            count_event = model.validate_event(event := next(expected), max_time)
            if index not in rejected:
                assert count_event, f"accepted an invalid event: {event!r}"
                results.append(count_event())
            else:
                message = rejected[index].message
                assert not count_event or "the limit max_" in message, (event, message)
                assert decoded.find_source_record(rejected[index])[0] < len(values)
        assert applied.event_count == results.count(True)
        assert applied.duplicate_count == results.count(False)
        outcomes.update(counted=applied.event_count, duplicates=applied.duplicate_count)
        outcomes["rejected"] += len(rejected)
    assert next(expected, StopIteration) is StopIteration


def assert_matches_model(boards: LocalBoardSet, model):
    events = {name: int(boards[name].record["events"]) for name in boards.names}
    assert events == dict(model.events), (events, model.events)
    for name in boards.names:
        assert set(boards[name].catalogue.names) <= model.items[name]
    actual, expected = get_stored_counts(boards), model.compute_counts()
    max_magnitude = defaultdict(float)
    for key, (_, size) in expected.items():
        max_magnitude[key[0]] = max(max_magnitude[key[0]], size)
    for key in actual.keys() | expected.keys():
        count, size = expected.get(key, (0, 0))
        # Allow for rounding, and for counts that decayed to zero.
        tolerance = 1e-8 * size + 1e-13 * max_magnitude[key[0]] + 1e-11
        assert abs(actual.get(key, 0) - count) <= tolerance, (key, actual.get(key), count)


# Lower the size thresholds, so that small boards also run the large-board kernels.
@patch("streamrank.boards.solving.MIN_INCREMENTAL_ENTRIES", 60)
@patch("streamrank.boards.incremental_solver._SMALL_BATCH", 1)
def solve_boards(boards: LocalBoardSet):
    for _ in range(2):
        boards.solve_boards(boards.names, max_iterations=25, rough_tol=1e-2)
    for name in boards.names:
        snapshot = boards.build_snapshot(name)
        assert np.isfinite(snapshot.scores).all() and np.isfinite(snapshot.comparisons).all(), name
        boards[name].compute_standard_errors()


def run_round(rng, outcomes):
    limits = rng.choice([{}, {}, {}, {"max_items": 25}, {"max_boards": 3}])
    store = StoreOptions.from_values(dedupe_window=4096, **limits)
    boards = LocalBoardSet(OPTIONS, OVERRIDES, store)
    model, now = ReferenceModel(lambda name: OVERRIDES.get(name, OPTIONS)), NOW
    history = []
    for _ in range(rng.randrange(1, 5)):
        values = [create_record(rng, now) for _ in range(rng.choice([1, 1, 5, 60, 200]))]
        history += values
        repeated = rng.choices(history, k=len(values) // 5)  # duplicates, and exact retractions
        values += [
            value.replace(b"{", rng.choice([b"{", b'{"retract":true,']), 1) for value in repeated
        ]
        apply_and_check(boards, model, values, now, outcomes)
        assert_matches_model(boards, model)
        assert boards.get_sizes().items <= store.max_items and len(boards.names) <= store.max_boards
        if rng.random() < 0.3:
            solve_boards(boards)
        if rng.random() < 0.3:
            boards = LocalBoardSet.from_state(boards.export_state(), OPTIONS, OVERRIDES, store)
            assert_matches_model(boards, model)
        now += rng.choice([0, 60, 1e5, 1e9])
