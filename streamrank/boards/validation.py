"""Assigns each event to a board, and rejects the events that the board's options do not allow."""

from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from streamrank.boards.registry import NO_BOARD, UNKNOWN, BoardRegistry, get_board_names
from streamrank.common.array_types import Bytes, Flags, Floats, Ints, RecordArray
from streamrank.common.columns import DictionaryColumn
from streamrank.common.jit import jit_no_alloc
from streamrank.common.text import format_value
from streamrank.config.model_options import ModelOptions
from streamrank.events import EventBatch, Rejection
from streamrank.events.board_lists import find_marked_events, number_events
from streamrank.events.features import FeatureRequest, read_features
from streamrank.events.grammar import HIDE, NO_CHOICE
from streamrank.events.rejection import MAX_PAIRS, ErrorCode, create_rejection

_NO_FEATURES = np.zeros((0, 0))


class BoardRules(NamedTuple):
    """The options that affect how an event is interpreted, by board index."""

    decays: Flags
    no_choice: Flags
    position_bias: Flags
    requires_sets: Flags
    feature_counts: Ints
    allows_teams: Flags


class BoardAssignment(NamedTuple):
    boards: Ints  # each event's board index, or NO_BOARD if it is rejected
    rejections: list[Rejection]
    new_boards: list[str]  # the boards to create, in index order
    rules: BoardRules
    over_limit: Ints  # the events that `max_boards` rejected
    features: Floats  # by participant, then by index in its board's option `features`


def validate_board_rules(
    registry: BoardRegistry, events: EventBatch, max_boards: int
) -> BoardAssignment:
    """Return each event's board and the rejections, without modifying `registry`."""
    boards, unknown_count = registry.find_boards(events)
    known_count, records = len(registry.boards), registry.store.boards
    decays, no_choice = records["half_life"] > 0, records["no_choice_index"] >= 0
    if registry.forecaster:
        decays |= registry.forecaster.arrays.settings["term_count"][:known_count] > 0
    has_slots, requires_sets = records["multipliers"] > 0, records["requires_sets"].copy()
    names: list[str] = []
    if unknown_count:
        new_board_events = np.flatnonzero(boards == UNKNOWN)
        names, name_indices = _find_distinct_boards(events, new_board_events)
        boards[new_board_events] = known_count + name_indices
        options = list(map(registry.get_options, names))
        added = np.array(
            [(bool(o.half_life), o.no_choice, o.position_bias, o.requires_sets) for o in options]
        )
        known = decays, no_choice, has_slots, requires_sets
        decays, no_choice, has_slots, requires_sets = map(np.append, known, added.T)
    models, model_indices = _index_models(registry, names)
    feature_counts = np.array([len(model.features) for model in models])[model_indices]
    allows_teams = np.array([model.supports_terms for model in models])[model_indices]
    rules = BoardRules(decays, no_choice, has_slots, requires_sets, feature_counts, allows_teams)

    rejections, codes = list(events.rejections), np.empty(len(events), np.uint8)
    headers, times, has_ts = events.event_headers, events.times, events.has_ts
    if _reject_by_rules(headers, times, has_ts, events.has_record_times, rules, boards, codes):
        rejections += [create_rejection(index, codes[index]) for index in np.flatnonzero(codes)]
    if events.has_invalid_slots is not None:
        invalid = np.flatnonzero(events.has_invalid_slots & (boards >= 0))
        invalid = invalid[rules.position_bias[boards[invalid]]]
        rejections += [create_rejection(index, ErrorCode.SLOTS) for index in invalid]
        boards[invalid] = NO_BOARD
    features = _NO_FEATURES
    if any(model.features for model in models):
        features, feature_rejections = _read_board_features(events, boards, models, model_indices)
        boards[[rejection.index for rejection in feature_rejections]] = NO_BOARD
        rejections += feature_rejections
    has_lists = bool(rejections or names) and bool(headers["is_continuation"].any())
    if has_lists:
        boards[find_marked_events(headers, boards == NO_BOARD)] = NO_BOARD
    if not names:
        return BoardAssignment(boards, rejections, [], rules, boards[:0], features)

    new_board_events = np.flatnonzero(boards >= known_count)
    name_indices = boards[new_board_events] - known_count
    accepted: Ints = np.flatnonzero(np.bincount(name_indices))
    capacity = max(max_boards - known_count, 0)
    if has_lists and 0 < capacity < len(accepted):
        event_indices = number_events(headers)[new_board_events]
        accepted = _select_whole_lists(event_indices, name_indices, capacity)
    accepted = accepted[:capacity]
    indices = np.full(len(names), NO_BOARD)
    indices[accepted] = known_count + np.arange(len(accepted))
    boards[new_board_events] = indices[name_indices]
    is_over_limit = indices[name_indices] == NO_BOARD
    over_limit = new_board_events[is_over_limit]
    for event, index in zip(over_limit, name_indices[is_over_limit], strict=True):
        name = format_value(names[index])
        rejections.append(create_rejection(event, ErrorCode.MAX_BOARDS, value=name))
    if has_lists:
        boards[find_marked_events(headers, boards == NO_BOARD)] = NO_BOARD
    retained = np.append(np.arange(known_count), known_count + accepted)
    rules = BoardRules._make(flags[retained] for flags in rules)
    new_boards = [names[i] for i in accepted]
    return BoardAssignment(boards, rejections, new_boards, rules, over_limit, features)


def _select_whole_lists(event_indices: Ints, name_indices: Ints, capacity: int) -> Ints:
    """Return the new boards of each event, in order, whose new boards all fit in `capacity`."""
    accepted: set[int] = set()
    rows = zip(event_indices.tolist(), name_indices.tolist(), strict=True)
    for _, event_rows in groupby(rows, itemgetter(0)):
        added = {name_index for _, name_index in event_rows} - accepted
        if len(accepted) + len(added) <= capacity:
            accepted |= added
        if len(accepted) == capacity:
            break
    return np.array(sorted(accepted), np.int64)


def _index_models(registry: BoardRegistry, new_names: list[str]) -> tuple[list[ModelOptions], Ints]:
    """Return the default and overriding options, and each known or new board's index in them."""
    known_count = len(registry.boards)
    model_indices = np.zeros(known_count + len(new_names), np.int64)
    new_indices = {name: index for index, name in enumerate(new_names, known_count)}
    for model_index, name in enumerate(registry.overrides, 1):
        if name in registry.by_name:
            model_indices[registry.by_name[name].index] = model_index
        elif name in new_indices:
            model_indices[new_indices[name]] = model_index
    return [registry.options, *registry.overrides.values()], model_indices


def _read_board_features(
    events: EventBatch, boards: Ints, models: list[ModelOptions], model_indices: Ints
) -> tuple[Floats, list[Rejection]]:
    requests: dict[str, FeatureRequest] = {}
    for index, model in enumerate(models):
        for column, name in enumerate(model.feature_names):
            if name not in requests:
                is_relative = np.zeros(len(models), np.bool_)
                requests[name] = FeatureRequest(np.full(len(models), -1), is_relative)
            requests[name].columns[index] = column
            requests[name].is_relative[index] = model.relative_features[column]
    by_board = {
        name: FeatureRequest(request.columns[model_indices], request.is_relative[model_indices])
        for name, request in requests.items()
    }
    values = np.zeros((len(events.participants), max(len(model.features) for model in models)))
    arrays = events.event_headers, events.participants, boards, values
    return values, read_features(events.features, by_board, *arrays)


@jit_no_alloc
def _reject_by_rules(
    headers: RecordArray,
    times: Floats,
    has_ts: Flags,
    has_record_times: bool,
    rules: BoardRules,
    boards: Ints,
    codes: Bytes,
) -> int:
    """Write each event's error code, or 0, to `codes`. Return the number of errors."""
    rejected_count = 0
    for event in range(len(headers)):
        header, board, code = headers[event], boards[event], 0
        if board >= 0 and header.shape < HIDE:
            if header.shape == NO_CHOICE and not rules.no_choice[board]:
                code = ErrorCode.NEEDS_NO_CHOICE.value
            elif header.size < 2 and not rules.no_choice[board]:
                code = ErrorCode.TOO_FEW.value
            elif header.has_teams and not rules.allows_teams[board]:
                code = ErrorCode.NEEDS_TERMS.value
            elif header.implied_pairs > MAX_PAIRS and (
                rules.requires_sets[board] or header.has_teams or rules.feature_counts[board] > 0
            ):
                code = ErrorCode.TOO_MANY_PAIRS.value
            elif rules.decays[board] and not has_ts[event]:
                if header.retract:
                    code = ErrorCode.RETRACT_NEEDS_TS.value
                elif np.isnan(times[event]) or not has_record_times:
                    code = ErrorCode.NEEDS_TS.value
        codes[event] = code
        if code:
            boards[event] = NO_BOARD
            rejected_count += 1
    return rejected_count


def _find_distinct_boards(events: EventBatch, indices: Ints) -> tuple[list[str], Ints]:
    """Return the board names of `events[indices]` in order, and each event's name index."""
    if events.event_headers["board"].max() < 0:
        return get_board_names(events, indices[:1]), np.zeros(len(indices), np.int64)
    tokens = events.event_headers["board"][indices]
    _, first_rows, token_codes = np.unique(tokens, return_index=True, return_inverse=True)
    order = first_rows.argsort()  # a table's rows share tokens, so each is decoded once
    names = DictionaryColumn.from_cells(get_board_names(events, indices[first_rows[order]]))
    return list(names.values), names.codes[order.argsort()][token_codes]
