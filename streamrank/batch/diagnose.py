"""Diagnoses the comparison graph of a complete input."""

from collections.abc import Sequence
from typing import Any

from streamrank.batch import fit as fitting
from streamrank.boards import Board, LocalBoardSet
from streamrank.common.array_types import Ints
from streamrank.common.errors import EventError
from streamrank.files.sources import Source
from streamrank.model.paper.diagnosis import Diagnosis, diagnose_counts

NO_CHOICE = "(no choice)"


def diagnose(source: Source, *, board: str | None = None, **options: Any) -> Diagnosis:
    """Measure the connectivity of the comparison graph, and find its weakest parts.

    Args:
        source: Files, a data frame or an iterable of events, as for `fit`.
        board: The board to diagnose. Required if the events are on several boards.
        **options: The model, storage and table options of `fit`.

    Returns:
        The board's components, spectral gaps, error bound and sparsest cut found.

    Raises:
        EventError: The board has no comparisons, or an event is invalid.
        OptionError: An option or `board` is invalid, or the table is ambiguous.
        StreamrankError: A file cannot be read.
    """
    boards, name = fitting.load_board(source, board, options)
    return diagnose_boards(boards, [name])[0]


def diagnose_boards(boards: LocalBoardSet, names: Sequence[str]) -> list[Diagnosis]:
    """Solve and diagnose each board in `names` that has comparisons."""
    for name in names:
        boards[name].rescale_counts()  # removes the counts that have decayed to zero
    if not (names := [name for name in names if len(boards[name].get_counted_nodes())]):
        raise EventError("there are no comparisons to diagnose")
    boards.solve_boards(names)
    return [_diagnose_board(boards[name]) for name in names]


def _diagnose_board(board: Board) -> Diagnosis:
    nodes = board.get_counted_nodes()
    ids = board.get_item_names(nodes)
    ids += [NO_CHOICE] * (len(nodes) - len(ids))

    def get_item_ids(indices: Ints) -> list[str]:
        return [ids[index] for index in indices.tolist()]

    weights = board.store.arrays.weights[nodes]
    counts = board.copy_effective_counts(nodes)
    return diagnose_counts(board.name, counts, board.scale, weights, get_item_ids)
