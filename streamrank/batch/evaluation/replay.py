"""Replays a log through a grid of settings.

The first half of the log is for training only. After that, each batch is predicted from the events
before it. The third quarter selects the settings, and the last quarter tests them.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller
from typing import Any

from streamrank.batch.evaluation.click_baselines import ClickBaseline
from streamrank.batch.evaluation.elo import EloBaseline
from streamrank.batch.evaluation.games import GameEncoder
from streamrank.batch.evaluation.glicko import GlickoBaseline
from streamrank.batch.evaluation.grid import (
    build_axes,
    derive_options,
    extend_settings,
    generate_settings,
)
from streamrank.batch.evaluation.predictors import BoardPredictor, Predictor
from streamrank.batch.evaluation.results import (
    ELO,
    GLICKO,
    MODEL,
    CandidateResult,
    EvaluationReport,
)
from streamrank.batch.evaluation.slates import SlateEncoder
from streamrank.batch.evaluation.summary import LogSummary
from streamrank.boards import LocalBoardSet
from streamrank.common.errors import EventError, OptionError
from streamrank.config.model_options import ModelOptions, StoreOptions, parse_duration
from streamrank.events import EventBatch
from streamrank.events.board_lists import expand_board_lists

_DEFAULT_BATCH_COUNT = 400  # batches per log, if no batch size is given


def evaluate_settings(
    read_log: Callable[[], Iterable[EventBatch]],
    options: ModelOptions,
    overrides: Mapping[str, ModelOptions],
    store: StoreOptions,
    grid: Mapping[str, Sequence[Any]] | None = None,
    batch_size: int | None = None,
) -> EvaluationReport:
    """Evaluate each combination of settings of the model and of each baseline.

    `read_log` returns the valid events, oldest first. It is called twice, and once more for each
    extension of the grid. `grid` replaces the default values of estimator, half_life, prior or
    margin, and is not extended. `batch_size` events are predicted at a time.
    """
    summary = _summarize_log(read_log())
    summary.has_features = any(board.features for board in (options, *overrides.values()))
    batch_size = batch_size or math.ceil(summary.event_count / _DEFAULT_BATCH_COUNT)
    grid = {name: values for name, values in (grid or {}).items() if values}
    axes = build_axes(summary, options, overrides, grid)

    def create_predictor(candidate: CandidateResult, games: GameEncoder) -> Predictor:
        settings = dict(candidate.settings)
        if candidate.method == ELO:
            k = settings.pop("k")
            settings |= {"estimator": "asr-mle", "half_life": None, "set_prior": 0}
            elo = EloBaseline(k, *derive_options(options, overrides, settings), store)
            return BoardPredictor(elo.boards, summary, elo.update_weights)
        if candidate.method == GLICKO:
            return GlickoBaseline(games, parse_duration(settings.pop("period")), **settings)
        if candidate.method != MODEL:
            return ClickBaseline(candidate.method, summary.unclicked_count > 0, **settings)
        model, boards = derive_options(options, overrides, settings)
        if not model.prior:
            raise OptionError("prior=0 cannot be tried: a new item needs prior > 0 to have a score")
        return BoardPredictor(LocalBoardSet(model, boards, store), summary)

    results: dict[str, list[CandidateResult]] = {method: [] for method in axes}
    auto_prior = None if "prior" in grid else options.prior or 1.0
    pending = [CandidateResult(m, s) for m in axes for s in generate_settings(axes[m], auto_prior)]
    if not any(candidate.method == MODEL for candidate in pending):
        raise OptionError(
            'no combination of the settings is valid: margin needs half_life "auto", and that and'
            ' position_bias need estimator "asr-mle"'
        )
    while pending:
        games = GameEncoder(has_times=bool(summary.span))
        batches = _split_batches(read_log(), summary.event_count, batch_size)
        _replay_batches(batches, pending, [create_predictor(c, games) for c in pending], summary)
        if math.isnan(pending[0].tuning.log_loss):
            raise EventError(
                "the third quarter of the log has no outcome to predict, so no settings can be"
                " selected: retractions, hidden marks and a slate log's other events are not scored"
            )
        for candidate in pending:
            results[candidate.method].append(candidate)
        pending = []
        for method, candidates in results.items():
            # Rounding keeps the grid's order, simplest first, among equivalent settings.
            candidates.sort(key=lambda candidate: round(candidate.tuning.log_loss, 9))
            added = extend_settings(candidates, list(grid) if method == MODEL else [])
            pending += [CandidateResult(method, settings) for settings in added]
    selected, _ = derive_options(options, {}, results[MODEL][0].settings)
    recommended = selected.model_dump() | dict(results[MODEL][0].settings)
    counts = summary.event_count, batch_size, summary.out_of_order
    return EvaluationReport(results, recommended, summary.is_slate_log, *counts)


def _summarize_log(log: Iterable[EventBatch]) -> LogSummary:
    """Return the summary of `log`, or raise EventError if it cannot be evaluated."""
    summary = LogSummary()
    for events in log:
        summary.add_events(events)
    if (count := summary.event_count) < 4:
        raise EventError(f"{count} events are too few to evaluate: at least 4 are required")
    if summary.is_slate_log and not summary.clicked_count:
        raise EventError("every slate has the no_choice outcome: at least one must have a winner")
    return summary


def _replay_batches(
    batches: Iterable[tuple[int, list[EventBatch]]],
    candidates: list[CandidateResult],
    predictors: list[Predictor],
    summary: LogSummary,
) -> None:
    """Replay `batches` through `predictors`, and append the scores to the aligned `candidates`."""
    encoder = SlateEncoder()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for split, chunks in batches:
            slates = None
            if summary.is_slate_log:
                rows = [
                    expand_board_lists(c)[0] if c.board_lists is not None else c for c in chunks
                ]
                slates = encoder.encode_events(rows)
            scores = pool.map(methodcaller("replay_batch", chunks, slates, split > 0), predictors)
            for candidate, score in zip(candidates, scores, strict=True):
                if split:
                    (candidate.tuning_batches, candidate.test_batches)[split - 1].append(score)


def _split_batches(
    log: Iterable[EventBatch], count: int, size: int
) -> Iterator[tuple[int, list[EventBatch]]]:
    """Yield each batch with the index of its split: 0 for training, 1 for tuning, 2 for test."""
    ends, offset = (count // 2, count * 3 // 4, count), 0
    chunks: list[EventBatch] = []
    for events in log:
        start = 0
        while start < len(events) and offset < count:
            split = (offset >= ends[0]) + (offset >= ends[1])
            capacity = size - sum(map(len, chunks)) if split else len(events)
            chunks.append(events.slice_events(start, start + min(capacity, ends[split] - offset)))
            start, offset = start + len(chunks[-1]), offset + len(chunks[-1])
            if not split or len(chunks[-1]) == capacity or offset == ends[split]:
                yield split, chunks
                chunks = []
