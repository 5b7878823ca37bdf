"""Logs of impressions and clicks, and a batch join of them that shares no code with the service."""

import gzip
import random
from collections import defaultdict

import orjson

import streamrank

START_TIME = 1.7e9


def create_inputs(impression_topic, click_topic):
    """Return the `inputs` setting for the records of this module."""
    impression_roles = ("id", "user", "items", "slots", "board", "ts")
    click_roles = ("impression", "user", "item", "ts")
    return [
        {
            "topic": impression_topic,
            "kind": "impression",
            "columns": {r: r for r in impression_roles},
        },
        {"topic": click_topic, "kind": "click", "columns": {r: r for r in click_roles}},
    ]


def join_in_batch(impressions, clicks, window):
    """Return the slate events of the joined log, and the clicks that match no impression."""
    by_id, by_user, distinct = {}, defaultdict(list), []
    for impression in impressions:
        if impression.get("id") not in by_id:
            distinct.append(impression := {**impression, "clicked": set()})
            by_user[impression.get("user")].append(impression)
            by_id |= {impression["id"]: impression} if "id" in impression else {}
    unmatched = []
    for click in clicks:
        if "impression" in click:
            candidates = [by_id[click["impression"]]] if click["impression"] in by_id else []
        else:
            candidates = by_user[click["user"]]
        candidates = [
            c
            for c in candidates
            if click["item"] in c["items"] and abs(c["ts"] - click["ts"]) <= window
        ]
        if earlier := [c for c in candidates if c["ts"] <= click["ts"]]:
            max(earlier, key=lambda c: c["ts"])["clicked"].add(click["item"])
        elif candidates:
            min(candidates, key=lambda c: c["ts"])["clicked"].add(click["item"])
        else:
            unmatched.append(click)
    return [_create_event(impression) for impression in distinct], unmatched


def _create_event(impression):
    listed = impression["items"]
    items, slots = list(dict.fromkeys(listed)), impression.get("slots", range(1, len(listed) + 1))
    return {
        "items": items,
        "slots": [slots[listed.index(item)] for item in items],
        "winner": sorted(impression["clicked"]),
        "ts": impression["ts"],
        "board": impression.get("board"),
    }


def generate_log(impression_count, window, seed):
    """Return impressions and clicks of every kind, each in order of `ts`."""
    rng, impressions, clicks = random.Random(seed), [], []
    for number in range(impression_count):
        time, user = START_TIME + (number + rng.random()) * window / 40, f"u{rng.randrange(12)}"
        # The catalogue drifts, so that the join also has names to release.
        items = [f"i{rng.randrange(15) + number // 100}" for _ in range(rng.randint(1, 6))]
        impression = {"items": items, "ts": time}
        impression |= rng.choice(
            [{"id": f"v{number}"}, {"user": user}, {"id": number, "user": user}]
        )
        if rng.random() < 0.3:
            impression["slots"] = rng.sample(range(1, 9), len(items))
        if rng.random() < 0.2:
            impression["board"] = "other"
        impressions += [impression] * (2 if "id" in impression and rng.random() < 0.1 else 1)
        for _ in range(rng.choice([0, 0, 1, 1, 2, 4])):
            keys = [{"impression": impression.get("id", "unknown")}, {"user": user}]
            item = rng.choice(items) if rng.random() < 0.95 else "unlisted"
            ts = time + window * rng.uniform(-0.3, 1.1)
            clicks.append({**rng.choice(keys), "item": item, "ts": ts})
    return impressions, sorted(clicks, key=lambda click: click["ts"])


def split_slates(slates, window, seed, first_number=0):
    """Split slate events into impressions and early, late and repeated clicks, in order of `ts`."""
    rng, impressions, clicks = random.Random(seed), [], []
    for number, slate in enumerate(slates, first_number):
        time, user = START_TIME + number * window / 200, f"u{number}"
        impression = {"id": f"v{number}", "user": user, "items": slate["items"], "ts": time}
        impressions += [impression] * rng.choice([1] * 9 + [2])
        for item in slate["winner"] * rng.choice([1, 1, 2, 3]):
            key = rng.choice([{"impression": impression["id"]}, {"user": user}])
            clicks.append({**key, "item": item, "ts": time + window * rng.uniform(-0.2, 0.8)})
    return impressions, sorted(clicks, key=lambda click: click["ts"])


def read_graphcm(data_directory):
    """Return the slates of graphcm, some of which list an item twice."""
    with gzip.open(data_directory / "graphcm.jsonl.gz") as file:
        return [{"items": row["items"], "winner": row["winner"]} for row in map(orjson.loads, file)]


def measure_score_error(snapshot, slates):
    """Return the largest difference between `snapshot` and a batch fit of the joined `slates`."""
    events = [{key: list(dict.fromkeys(items)) for key, items in s.items()} for s in slates]
    fit = streamrank.fit(events, no_choice=True, tol=1e-9)
    expected = dict(zip(fit.items, fit.scores, strict=True))
    scores = dict(zip(snapshot.items, snapshot.scores, strict=True))
    assert scores.keys() == expected.keys()
    return float(max(abs(scores[item] - score) for item, score in expected.items()))
