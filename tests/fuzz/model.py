"""A reference model of event validation and counting that shares no code with the package."""

import json
import math
from collections import Counter, defaultdict
from datetime import UTC, datetime

NO_CHOICE_SIDE = frozenset([None])
DRAW = "draw"  # the winner of a Davidson draw
MAX_SLOT = 128
MIN_TIME = datetime.min.replace(tzinfo=UTC).timestamp()


def require_valid(condition):
    if not condition:
        raise ValueError("invalid event")


def parse_record(value):
    """Return the events of a record. Invalid JSON yields one event that is not an object."""

    def parse_float(text):
        require_valid(math.isfinite(float(text)))
        return float(text)

    def parse_int(text):
        parse_float(text)  # an integer that overflows a float is invalid JSON
        return int(text)

    def require_unicode(parsed):
        json.dumps(parsed, ensure_ascii=False).encode()  # raises on a lone surrogate
        return parsed

    try:
        parsed = json.loads(
            value.decode(),
            parse_float=parse_float,
            parse_int=parse_int,
            parse_constant=lambda _: require_valid(False),
            object_pairs_hook=lambda pairs: dict(require_unicode(pairs)),
        )
        return require_unicode(parsed) if isinstance(parsed, list) else [parsed]
    except (ValueError, RecursionError):
        return [None]


def parse_id(value):
    require_valid(type(value) in (str, int) and 0 < len(str(value).encode()) <= 1024)
    return str(value)


def parse_ids(values):
    require_valid(isinstance(values, list))
    ids = [parse_id(value) for value in values]
    require_valid(len(set(ids)) == len(ids))
    return ids


def parse_time(ts):
    digits = ts.replace(".", "", 1) if isinstance(ts, str) else ""
    if isinstance(ts, str) and not (digits.isdigit() and (len(ts) != 8 or "." in ts)):
        parsed = datetime.fromisoformat(ts)
        seconds = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    else:
        require_valid(type(ts) in (int, float) or digits.isdecimal())
        seconds = float(ts) / 1000 ** ((abs(float(ts)) >= 1e11) + (abs(float(ts)) >= 1e14))
    require_valid(seconds >= MIN_TIME)
    return seconds


def parse_numbers(values, count):
    require_valid(isinstance(values, list) and len(values) == count)
    require_valid(all(type(value) in (int, float) for value in values))
    return list(map(float, values))


def parse_ordered_sides(event, fields):
    """Return the listed sides and their ranks, for the shapes with `teams`, `ranks` or `scores`."""
    numbers = [key for key in ("ranks", "scores") if key in fields]
    require_valid(
        ("teams" in fields) != ("items" in fields) and bool(numbers) != bool(event.get("tie"))
    )
    teams = event["teams"] if "teams" in fields else [[item] for item in event["items"]]
    require_valid(isinstance(teams, list) and len(teams) >= 2)
    sides = [frozenset(parse_ids(team)) for team in teams]
    require_valid(all(sides) and parse_ids([member for side in sides for member in side]))
    keys = parse_numbers(event[numbers[0]], len(sides)) if numbers else [0] * len(sides)
    levels = sorted(set(keys), reverse=numbers == ["scores"])
    return sides, [
        [side for side, k in zip(sides, keys, strict=True) if k == key] for key in levels
    ]


def parse_outcome(event, options):
    """Return the sides in feature order, the ranks (best first), and the unranked sides.

    A side is a frozenset of items. Null is treated as absent.
    """
    fields = {key for key, value in event.items() if value is not None}
    is_mark = {"item", "hidden"} <= fields
    shapes = [fields & {"winner", "loser"}, "ranking" in fields, event.get("tie"), is_mark]
    require_valid(sum(map(bool, shapes)) <= 1)
    shown = parse_ids(event["items"]) if "items" in fields else None
    slate, no_choice = False, options.no_choice
    if is_mark:
        require_valid(shown is None and not event.get("retract"))
        return [], None, [frozenset([parse_id(event["item"])])]
    require_valid("loser" not in fields or shown is None)
    if {"winner", "loser"} <= fields:
        ranks = [[event["winner"]], [event["loser"]]]
    elif "ranking" in fields:
        require_valid(isinstance(event["ranking"], list) and event["ranking"])
        ranks = event["ranking"]
    elif shown is not None and event.get("tie"):
        ranks = [shown]
    elif shown is not None and "winner" in event:
        slate, ranks = True, [] if event["winner"] in (None, []) else [event["winner"]]
        require_valid(shown and (ranks or no_choice))
    else:
        return *parse_ordered_sides(event, fields), []
    ranks = [parse_ids(rank if isinstance(rank, list) else [rank]) for rank in ranks]
    ranked = parse_ids([item for rank in ranks for item in rank])
    require_valid(all(ranks) and (shown is None or set(ranked) <= set(shown)))
    sides = [frozenset([item]) for item in shown or ranked]
    unranked = [frozenset([item]) for item in shown or () if item not in ranked]
    ranks = [[frozenset([item]) for item in rank] for rank in ranks]
    if slate and no_choice:
        if not ranks:
            return sides, [[NO_CHOICE_SIDE]], unranked
        return sides, ranks, [*unranked, NO_CHOICE_SIDE]
    require_valid(len(sides) >= 2)
    return sides, ranks, unranked


def parse_features(event, side_count, options):
    """Return the tuple of feature values of each side."""
    columns = []
    for feature in options.features:
        require_valid(isinstance(event.get("features"), dict))
        values = parse_numbers(event["features"].get(feature.partition(":")[0]), side_count)
        require_valid(all(abs(value) <= 1e100 for value in values))
        divisor = math.fsum(values) + 1 if feature.endswith(":relative") else 1
        require_valid(divisor > 0)
        columns.append([value / divisor for value in values])
    return [tuple(column[side] for column in columns) for side in range(side_count)]


def parse_slots(event, side_count):
    """Return the slot of each side, from 1. Without `items` or `teams`, all are in slot 1."""
    is_unlisted = any(event.get(key) is not None for key in ("ranking", "winner"))
    is_unlisted &= event.get("items") is None
    is_unlisted &= event.get("ranking") is not None or event.get("loser") is not None
    if event.get("slots") is None:
        slots = [1] * side_count if is_unlisted else range(1, side_count + 1)
    else:
        slots = parse_numbers(event["slots"], side_count)
        require_valid(not is_unlisted and all(slot >= 1 and slot.is_integer() for slot in slots))
    return [min(slot, MAX_SLOT) for slot in slots]


def parse_alternatives(event, options):
    """Return the ranks, the unranked alternatives, and each alternative's slot.

    An alternative is (side, feature values). The ranks of a `hidden` event are None.
    """
    sides, ranks, unranked = parse_outcome(event, options)
    if ranks is None:
        return None, [(unranked[0], ())], {}
    has_teams = any(len(side) > 1 for side in sides)
    require_valid(not has_teams or (options.estimator == "asr-mle" and not options.set_prior))
    below, pairs = len(sides), 0
    for rank in ranks:
        pairs, below = pairs + len(rank) * (below - 1), below - len(rank)
    require_valid(pairs <= 250_000 or not (options.set_prior or options.features or has_teams))
    values = dict(zip(sides, parse_features(event, len(sides), options), strict=True))
    values[NO_CHOICE_SIDE] = (0.0,) * len(options.features)
    slots = parse_slots(event, len(sides)) if options.position_bias else []
    ranks = [[(side, values[side]) for side in rank] for rank in ranks]
    return ranks, [(side, values[side]) for side in unranked], dict(zip(sides, slots, strict=False))


def describe_payload(event, ranks, unranked, slots):
    """Return a value that is equal for two events with the same content, ignoring `ts`."""
    weight = event.get("weight") or 1
    if ranks is None:
        return weight, unranked[0], event["hidden"]
    if len(unranked) == 1 and unranked[0][0] != NO_CHOICE_SIDE:
        ranks, unranked = [*ranks, unranked], []
    return weight, tuple(map(frozenset, ranks)), frozenset(unranked), frozenset(slots.items())


class ReferenceModel:
    def __init__(self, get_options):
        self.get_options = get_options
        self.events, self.items = Counter(), defaultdict(set)
        self.payloads = defaultdict(set)  # (board, id, retract): the payloads that were counted
        self.unmatched_times = defaultdict(list)  # (board, id, payload, ts, retract): times
        self.wins = defaultdict(list)  # (board, winner or DRAW, alternatives): [(count, time), ...]
        self.newest_time = defaultdict(lambda: -math.inf)

    def validate_event(self, event, max_time):
        """Return None for an invalid event, or a function that counts it unless a duplicate."""
        try:
            require_valid(isinstance(event, dict))
            listed = "default" if event.get("board") is None else event["board"]
            listed = listed if isinstance(listed, list) else [listed]
            require_valid(0 < len(listed) <= 64)
            boards = dict.fromkeys(map(parse_id, listed))
            counters = [self._validate_on_board(event, board, max_time) for board in boards]
        except ValueError:
            return None
        return lambda: sum(count_event() for count_event in counters) > 0

    def _validate_on_board(self, event, board, max_time):
        fields = {key: value for key, value in event.items() if value is not None}
        flags = [fields.get(flag, False) for flag in ("tie", "hidden", "retract")]
        require_valid(all(type(flag) is bool for flag in flags))
        weight = fields.get("weight", 1)
        require_valid(type(weight) in (int, float) and 0 < weight <= 1e15)
        event_id = parse_id(fields["id"]) if "id" in fields else None
        options, retract = self.get_options(board), fields.get("retract", False)
        time = parse_time(fields["ts"]) if "ts" in fields else max_time
        require_valid(time <= max_time + 86400)
        require_valid("ts" in fields or not (options.half_life and retract))
        ranks, unranked, slots = parse_alternatives(event, options)
        payload = describe_payload(event, ranks, unranked, slots)
        counted, opposite = (self.payloads[board, event_id, r] for r in (retract, not retract))
        live = self.payloads[board, event_id, False] - self.payloads[board, event_id, True]
        require_valid(not live or payload in counted | opposite)  # otherwise a conflict

        def count_event():
            if payload in counted:
                return False
            if event_id is not None:
                counted.add(payload)
            effective_time, key = min(time, max_time), (board, event_id, payload, time)
            if options.half_life and ranks is not None and (retract or time > max_time):
                if counterparts := self.unmatched_times[*key, not retract]:
                    effective_time = counterparts.pop()
                else:
                    self.unmatched_times[*key, retract].append(effective_time)
            self._add_counts(board, ranks, unranked, -weight if retract else weight, effective_time)
            return True

        return count_event

    def _add_counts(self, board, ranks, unranked, count, time):
        self.events[board] += 1
        below = {*unranked, *(alternative for rank in ranks or () for alternative in rank)}
        sides = {side for side, _ in below}
        self.items[board] |= frozenset().union(*sides) - NO_CHOICE_SIDE
        has_draw = self.get_options(board).tie_model == "davidson"
        has_draw &= len(sides) == 2 and NO_CHOICE_SIDE not in sides
        for rank in ranks or ():
            self.newest_time[board] = max(self.newest_time[board], time)
            below -= set(rank)
            if has_draw and len(rank) == 2:
                self.wins[board, DRAW, frozenset(rank)].append((count, time))
                continue
            for winner in rank:
                if below:
                    self.wins[board, winner, frozenset({winner} | below)].append((count, time))
                if len(rank) > 1:
                    self.wins[board, winner, frozenset(rank)].append((count / len(rank), time))

    def compute_counts(self):
        """Return each decayed signed count, and the sum of the magnitudes of its terms."""
        totals = {}
        for key, terms in self.wins.items():
            half_life, now = self.get_options(key[0]).half_life, self.newest_time[key[0]]
            decayed = [n * 2 ** ((time - now) / (half_life or math.inf)) for n, time in terms]
            totals[key] = math.fsum(decayed), sum(map(abs, decayed))
        return totals
