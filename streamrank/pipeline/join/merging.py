"""Merges a step's comparisons and the join's slates, so that boards see them in record order."""

from dataclasses import replace
from typing import Any

import numpy as np

from streamrank.common.array_types import Ints
from streamrank.events import MISSING, EventBatch
from streamrank.events.features import EventFeatures
from streamrank.events.flattening import TokenBuffer
from streamrank.events.number_lists import NumberLists


def merge_events(comparisons: EventBatch, slates: EventBatch, order: Ints) -> EventBatch:
    """Concatenate the batches and apply the permutation `order`. `slates` is from the join."""
    first, second = comparisons.tokens, slates.tokens
    token_count, byte_count = len(first.fingerprints), first.bounds[-1]
    headers, participants = slates.event_headers.copy(), slates.participants.copy()
    headers["first_participant"] += len(comparisons.participants)
    headers["board"][headers["board"] >= 0] += token_count
    participants["token"] += token_count

    def pad_array(array: Any, fill: Any) -> Any:
        return None if array is None else np.append(array, np.full(len(slates), fill))

    features, lists = comparisons.features, comparisons.board_lists
    if features:
        rows = np.arange(len(features.column)) if features.rows is None else features.rows
        features = EventFeatures([*features.column, MISSING], pad_array(rows, len(features.column)))
    if lists:
        lists = NumberLists(pad_array(lists.sizes, 0), pad_array(lists.starts, 0), lists.values)
    assert slates.repeat_counts is not None and comparisons.repeat_counts is None
    merged = replace(
        comparisons,
        event_headers=np.concatenate([comparisons.event_headers, headers]),
        participants=np.concatenate([comparisons.participants, participants]),
        tokens=TokenBuffer(
            first.text[:byte_count] + second.text,
            np.append(first.bounds, second.bounds[1:] + byte_count),
            np.concatenate([first.fingerprints, second.fingerprints]),
        ),
        weights=np.append(comparisons.weights, slates.weights),
        times=np.append(comparisons.times, slates.times),
        has_ts=np.append(comparisons.has_ts, slates.has_ts),
        repeat_counts=np.append(np.ones(len(comparisons), np.int64), slates.repeat_counts),
        raw_times=pad_array(comparisons.raw_times, np.nan),
        has_invalid_slots=pad_array(comparisons.has_invalid_slots, False),
        margins=pad_array(comparisons.margins, np.nan),
        features=features,
        board_lists=lists,
    )
    new_indices = order.argsort()
    rejections = [replace(r, index=int(new_indices[r.index])) for r in comparisons.rejections]
    return merged.select_events(order, rejections)
