"""Ranks a complete input in one pass."""

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

from streamrank.boards import BoardSet, LocalBoardSet
from streamrank.boards.identification import require_identified
from streamrank.boards.ingest import IngestResult
from streamrank.common.errors import EventError, OptionError
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.config.read_options import FileOptions, ReadRequirements
from streamrank.files.sources import InputReader, Source
from streamrank.formats.tables.batch import NO_RANK, NO_RESULT, NO_WEIGHT, TEAMS, InputBatch
from streamrank.snapshot import Snapshot
from streamrank.snapshot.comparison import apply_anchor_option

_MAX_NAMES = 10  # per error message
_ROUTINE_NOTES = {NO_RESULT, NO_RANK, NO_WEIGHT, TEAMS}  # these give no warning


class _FitOptions(ModelOptions, StoreOptions, FileOptions):
    """The keyword options of `fit`."""


def fit(
    source: Source,
    *,
    board: str | None = None,
    tol: float = 1e-6,
    max_iterations: int | None = None,
    with_se: bool = True,
    anchor: str | tuple[str | int, float] | None = None,
    **options: Any,
) -> Snapshot:
    """Rank the items of a complete input.

    Skipped events, and a fit that does not converge, give a RuntimeWarning.

    Args:
        source: A path, a glob, a directory or a list of paths; a pandas, polars or Arrow frame;
            or an iterable of events or rows.
        board: The board to rank. Required if the events are on several boards.
        tol: The solver's convergence tolerance.
        max_iterations: The solver's iteration limit, or None for its default.
        with_se: Whether to compute standard errors.
        anchor: "ITEM=VALUE" or (item, value), for scores and `se` relative to that item.
        **options: The model and storage options of `Ranker`, and the table options `columns`,
            `outcomes`, `winner_is`, `places_from`, `bye`, `dates`, `decimal`, `encoding`,
            `sheet`, `dedupe` and `skip_invalid`. `overall=True` adds the board "overall".

    Returns:
        The board's snapshot, with its items in descending order of score.

    Raises:
        EventError: The input is empty, or has an invalid event and `skip_invalid` is false.
        OptionError: An option or `board` is invalid, or the table is ambiguous.
        StreamrankError: A file cannot be read.
        TypeError: `source` has an unsupported type.
    """
    boards, name = load_board(source, board, options)
    (snapshot,) = solve_boards(boards, [name], tol, max_iterations, with_se)
    if not snapshot.convergence.converged:
        warnings.warn(format_convergence_warning(snapshot), RuntimeWarning, stacklevel=2)
    return snapshot if anchor is None else apply_anchor_option(snapshot, anchor)


def load_board(
    source: Source, board: str | None, options: Mapping[str, Any]
) -> tuple[LocalBoardSet, str]:
    """Ingest `source` with the `options` of `fit`. Return the boards and the selected name."""
    validated = _FitOptions.from_values(**options)
    with InputReader(source, validated) as reader:
        boards = load_boards(reader, validated, {}, validated)
    if reader.skipped.invalid_count or reader.skipped.note_counts.keys() - _ROUTINE_NOTES:
        warnings.warn(" ".join(reader.skipped.format_notes()), RuntimeWarning, stacklevel=3)
    names = select_boards(boards, board)
    if len(names) > 1:
        raise OptionError(f"the events are on {_format_names(names)}: pick one with board=")
    return boards, names[0]


def load_boards(
    source: InputReader,
    model: ModelOptions,
    overrides: Mapping[str, ModelOptions],
    store: StoreOptions,
) -> LocalBoardSet:
    """Return new boards that contain all events of `source`."""
    boards = LocalBoardSet(model, overrides, store)
    requirements = ReadRequirements.from_models([model, *overrides.values()])
    with boards.sort_by_time():
        ingest_batches(boards, source, source.read_batches(time.time(), requirements))
    return boards


def ingest_batches(
    boards: LocalBoardSet, source: InputReader, batches: Iterable[InputBatch]
) -> None:
    """Apply every valid event, and pass the rejections to `source`.

    After the first batch, a worker thread applies each batch while this thread reads the next.
    """
    remaining = iter(batches)
    for batch in islice(remaining, 1):
        source.handle_rejections(batch, boards.apply_events(batch.events).rejections)
        boards.reserve_edges(batch.similar_batches)
    pending: list[tuple[InputBatch, Future[IngestResult]]] = []

    def wait_for_pending() -> None:
        if pending:
            batch, applied = pending.pop()
            source.handle_rejections(batch, applied.result().rejections)

    with ThreadPoolExecutor(1, "count") as executor:
        try:
            for batch in remaining:
                wait_for_pending()
                pending.append((batch, executor.submit(boards.apply_events, batch.events)))
        finally:  # an invalid event takes precedence over a later read error
            wait_for_pending()


def select_boards(boards: BoardSet, board: str | None) -> list[str]:
    """Return `[board]`, or all board names in sorted order if `board` is None."""
    if not boards.names:
        raise EventError("there are no events to rank")
    if board is None:
        return sorted(boards.names)
    if board not in boards.names:
        raise OptionError(f"no board {board!r}: the events are on {_format_names(boards.names)}")
    return [board]


def solve_boards(
    boards: BoardSet, names: Sequence[str], tol: float, max_iterations: int | None, with_se: bool
) -> Iterator[Snapshot]:
    """Solve the boards together, then lazily yield the snapshot of each."""
    boards.solve_boards(names, tol, max_iterations)
    for name in names:
        if with_se:
            boards[name].compute_standard_errors()
        snapshot = boards.build_snapshot(name)
        require_identified(snapshot, boards[name].identification)
        yield snapshot


def format_convergence_warning(snapshot: Snapshot) -> str:
    """Return the warning message for a snapshot that did not converge."""
    report = snapshot.convergence
    return (
        f"board {snapshot.board!r} did not converge in {report.iterations} iterations: "
        f"the estimated score error is {report.error:.2g}"
    )


def _format_names(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(map(repr, names[:_MAX_NAMES])) + suffix
