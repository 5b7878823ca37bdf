"""Builds the JSON body of each query's response. `response_models` declares their schemas."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from heapq import nsmallest
from itertools import chain, compress
from typing import Any

import numpy as np

from streamrank.common.array_types import Ints
from streamrank.formats.snapshots import build_summary, encode_rows
from streamrank.pipeline.history import BoardHistory
from streamrank.snapshot import Row, Snapshot
from streamrank.snapshot.comparison import parse_anchor
from streamrank.snapshot.prediction import get_members
from streamrank.web import queries
from streamrank.web.responses import HttpError, InvalidRequestError
from streamrank.web.search_index import fold_text
from streamrank.web.sorted_snapshot import SortedSnapshot

JsonBody = dict[str, Any]


def build_boards_body(snapshots: Mapping[str, Snapshot], query: queries.BoardsQuery) -> JsonBody:
    substring = fold_text(query.q)
    names = [name for name in snapshots if substring in fold_text(name)]
    ordered = nsmallest(query.offset + query.limit, names, lambda name: (name != "default", name))
    summaries = [build_summary(snapshots[name]) for name in ordered[query.offset :]]
    return {"total": len(names), "boards": summaries}


def build_top_body(ranking: SortedSnapshot, query: queries.TopQuery) -> JsonBody:
    rows = _build_rows_body(ranking.snapshot, ranking.get_page(query.offset, query.limit), query)
    body = build_summary(ranking.snapshot) | {"order": ranking.order} | rows
    if "anchor" in body and "no_choice_score" in body:
        body["no_choice_score"] += rows["anchor"].offset
    return body


def build_item_body(ranking: SortedSnapshot, query: queries.ItemQuery) -> JsonBody:
    with _translate_errors():
        row = ranking.get_row(query.item)
    body = _get_version_fields(ranking.snapshot) | _build_rows_body(ranking.snapshot, [row], query)
    row_fields: JsonBody = body.pop("items")[0]
    return body | row_fields


def build_history_body(
    ranking: SortedSnapshot, query: queries.HistoryQuery, history: BoardHistory
) -> JsonBody:
    """Return the stored points before the snapshot, and the snapshot as the last point."""
    snapshot = ranking.snapshot
    assert snapshot.time is not None
    with _translate_errors():
        rows = list(map(ranking.get_row, dict.fromkeys(query.item)))
    rows, now = rows or ranking.get_page(0, query.limit), snapshot.time.timestamp()
    times, *columns = history.find_series([row.item for row in rows])
    is_selected = (times > query.since) & (times < now)
    # Single precision has about seven digits. NaN is serialized as null.
    ranks, scores, se = (column[:, is_selected].round(6).tolist() for column in columns)
    items = [
        {
            "item": row.item,
            "ranks": [*(rank or None for rank in ranks[index]), row.rank],
            "scores": [*scores[index], row.score],
            "se": [*se[index], row.se],
        }
        for index, row in enumerate(rows)
    ]
    body = _get_version_fields(snapshot) | {"tracked_ranks": history.rank_count}
    return body | {"times": [*times[is_selected].tolist(), now], "items": items}


def build_search_body(ranking: SortedSnapshot, query: queries.SearchQuery) -> JsonBody:
    match_count, equal_count, rows = ranking.search_items(query.q, query.limit, query.offset)
    counts = {"total": match_count, "equal_count": equal_count}
    rows_body = _build_rows_body(ranking.snapshot, rows, query)
    return _get_version_fields(ranking.snapshot) | counts | rows_body


def _build_rows_body(snapshot: Snapshot, rows: list[Row], query: queries.RowsQuery) -> JsonBody:
    """Return `items` and any `anchor`. Only `rows` are anchored: no time is linear in the board."""
    items = encode_rows(snapshot, rows)
    if query.anchor is None:
        return {"items": items}
    with _translate_errors():
        item, value = parse_anchor(query.anchor)
        anchor = snapshot.resolve_anchor(item, value or 0.0)
    scores, se = snapshot.compute_anchored_columns(snapshot.find_all(r.item for r in rows), anchor)
    for fields, score, error in zip(items, scores.tolist(), se.tolist(), strict=True):
        fields.update(score=score, se=error)  # NaN is serialized as null
    return {"anchor": anchor, "items": items}


def build_probabilities_body(ranking: SortedSnapshot, query: queries.ChoiceQuery) -> JsonBody:
    snapshot, arguments = ranking.snapshot, (query.items, query.features, query.displayed)
    with _translate_errors():
        probabilities = snapshot.probabilities(*arguments)
    sides = list(map(get_members, query.items))
    members, starts = list(chain.from_iterable(sides)), np.cumsum([0, *map(len, sides[:-1])])
    indices = snapshot.find_all(members)
    scores = np.add.reduceat(snapshot.get_scores(members), starts)
    is_known = np.logical_and.reduceat(indices >= 0, starts)
    columns = query.items, probabilities.tolist(), scores.tolist(), is_known.tolist()
    rows = [
        {"item": item, "probability": probability, "score": score, "known": known}
        for item, probability, score, known in zip(*columns, strict=True)
    ]
    body = _get_version_fields(snapshot) | {"comparable": _is_comparable(snapshot, indices)}
    body["items"] = rows
    if (click_rates := snapshot.get_click_rates(query.items)) is not None:
        for row, click_rate in zip(rows, click_rates.tolist(), strict=True):
            row["click_rate"] = click_rate
        body["no_choice"] = snapshot.compute_no_choice_probability(*arguments)
    rows.sort(key=lambda row: -row["probability"])
    return body


def build_outcome_body(ranking: SortedSnapshot, query: queries.OutcomeQuery) -> JsonBody:
    snapshot, sides = ranking.snapshot, (query.first, query.second)
    with _translate_errors():
        outcomes = snapshot.outcome_probabilities(*sides, query.features, query.displayed)
    indices = snapshot.find_all(members := query.first + query.second)
    body = _get_version_fields(snapshot) | outcomes._asdict()
    body["comparable"] = _is_comparable(snapshot, indices)
    body["unknown"] = list(compress(members, indices < 0))
    if snapshot.no_choice_score is not None:
        arguments = sides, query.features, query.displayed
        body["no_choice"] = snapshot.compute_no_choice_probability(*arguments)
    return body


def build_compare_body(ranking: SortedSnapshot, query: queries.CompareQuery) -> JsonBody:
    with _translate_errors():
        comparison = ranking.snapshot.compare(query.a, query.b)
    items = {"a": query.a, "b": query.b}
    return _get_version_fields(ranking.snapshot) | items | comparison._asdict()


def _is_comparable(snapshot: Snapshot, indices: Ints) -> bool:
    return len(set(snapshot.component[indices[indices >= 0]].tolist())) <= 1


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert the errors that a snapshot raises for its arguments to error responses."""
    try:
        yield
    except KeyError as error:
        raise HttpError(404, "unknown_item", error.args[0]) from None
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def build_sample_body(ranking: SortedSnapshot, query: queries.SampleQuery) -> JsonBody:
    items = ranking.snapshot.sample(query.candidates, query.k, query.seed)
    return _get_version_fields(ranking.snapshot) | {"items": items}


def build_pairs_body(ranking: SortedSnapshot, query: queries.SuggestionsQuery) -> JsonBody:
    pairs = ranking.snapshot.suggest(query.limit, query.top)
    return _get_version_fields(ranking.snapshot) | {"pairs": pairs}


def _get_version_fields(snapshot: Snapshot) -> JsonBody:
    return {"board": snapshot.board, "version": snapshot.version, "time": snapshot.time}
