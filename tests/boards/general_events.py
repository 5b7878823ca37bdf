"""Random events with every term, and their expected rows, derived without the package."""

import itertools
from collections import defaultdict

NO_CHOICE = "(no choice)"


def create_event(rng, options, item_count=8):
    """Create a random event that is valid under the option values `options`."""
    items = [f"item{i}" for i in rng.sample(range(item_count), rng.choice([2, 2, 3, 5]))]
    shape = rng.choice(["pair", "tie", "slate", "ranks", "teams"])
    if shape == "pair":
        event, side_count = {"winner": items[0], "loser": items[1]}, 2
    elif shape == "teams":
        side_count = rng.randint(2, min(len(items), 3))
        event = {"teams": [items[i::side_count] for i in range(side_count)]}
    else:
        event, side_count = {"items": items}, len(items)
    if shape == "tie":
        event["tie"] = True
    elif shape == "slate":
        event["winner"] = rng.choice([*items, items[:2], *[None] * options.get("no_choice", 0)])
    elif shape != "pair":
        event["ranks"] = [rng.randrange(3) for _ in range(side_count)]
    names = options.get("features", ())
    event["features"] = {name: rng.choices([0, 1.5], k=side_count) for name in names}
    return event | {"weight": rng.choice([1, 1, 0.3, 7])}


def _list_sides(event, options):
    """Return the sides as (members, slot, feature values), and the sides at each rank."""
    if "loser" in event:
        teams, ranks = [[event["winner"]], [event["loser"]]], [0, 1]
    else:
        teams = event.get("teams") or [[item] for item in event["items"]]
        winners = event.get("winner") or []
        winners = winners if isinstance(winners, list) else [winners]
        ranks = [0 if "tie" in event or team[0] in winners else None for team in teams]
        ranks = event.get("ranks", ranks)
    has_slots = options.get("position_bias", False) and "loser" not in event
    values = [event["features"][name] for name in options.get("features", ())]
    sides = [
        (frozenset(team), index * has_slots, tuple(column[index] for column in values))
        for index, team in enumerate(teams)
    ]
    levels = sorted({rank for rank in ranks if rank is not None})
    return sides, [[s for s, r in zip(sides, ranks, strict=True) if r == level] for level in levels]


def list_choices(event, options):
    """Yield (sides, has_draw, winning side or "draw", share of the event's weight)."""
    sides, groups = _list_sides(event, options)
    if options.get("no_choice") and "items" in event and "winner" in event:
        sides.append((frozenset([NO_CHOICE]), 0, (0,) * len(sides[0][2])))
        groups = groups or [sides[-1:]]
    elif options.get("tie_model") == "davidson" and len(sides) == 2:
        yield frozenset(sides), True, "draw" if len(groups[0]) == 2 else groups[0][0], 1
        return
    remaining = set(sides)
    for group in groups:
        remaining -= set(group)
        for side in group:
            if remaining:
                yield frozenset({side, *remaining}), False, side, 1
            if len(group) > 1:
                yield frozenset(group), False, side, 1 / len(group)


def count_expected_outcomes(events, options):
    counts = defaultdict(float)
    for event in events:
        for *key, share in list_choices(event, options):
            counts[tuple(key)] += share * event["weight"]
    return dict(counts)


def count_stored_outcomes(board):
    """Return the decayed counts of all kinds of row, with the keys of the expected outcomes."""
    nodes, result = board.get_counted_nodes(), defaultdict(float)
    names = [*board.get_item_names(nodes), NO_CHOICE]
    counts, rows = board.copy_effective_counts(nodes), board.get_general_rows(nodes)

    def add_row(sides, has_draw, wins):
        for outcome, count in zip([*sides, "draw"], wins, strict=False):
            if count:
                result[frozenset(sides), has_draw, outcome] += count * board.scale

    def create_side(members, slot=0, values=()):
        return frozenset(names[member] for member in members), int(slot), tuple(values)

    for winner, loser, count in zip(*counts[:3], strict=True):
        add_row([create_side([winner]), create_side([loser])], False, [count])
    for start, end in itertools.pairwise(counts.starts):
        sides = [create_side([counts.members[i]], counts.slots[i]) for i in range(start, end)]
        add_row(sides, False, counts.set_wins[start:end])
    teams = [rows.members[start:end] for start, end in itertools.pairwise(rows.member_starts)]
    for row, (start, end) in enumerate(itertools.pairwise(rows.starts)):
        sides = [create_side(teams[i], rows.slots[i], rows.features[i]) for i in range(start, end)]
        has_draw = bool(rows.has_draw[row])
        add_row(sides, has_draw, [*rows.wins[start:end], rows.draws[row] * has_draw])
    return dict(result)
