import io

import streamrank
from streamrank.boards import LocalBoardSet
from streamrank.events import decode_events
from streamrank.formats.checkpoint import read_state, write_state


def make_wins(winner, loser, times=1, **fields):
    return [{"winner": winner, "loser": loser, **fields}] * times


def solve_events(events, with_se=False, **options):
    ranker = streamrank.Ranker(**options)
    ranker.update(events)
    snapshot = ranker.solve(tol=1e-8, with_se=with_se)
    assert snapshot.convergence.converged
    return snapshot


def apply_events(boards, events, cap=4e9):
    """Apply `events` as records with the timestamp `cap`. An invalid one raises."""
    return boards.apply_events(decode_events(events, cap, has_record_times=True), strict=True)


def restore_boards(boards, options, **arguments):
    """Copy `boards` by writing and reading a checkpoint."""
    write_state(file := io.BytesIO(), boards.export_state())
    return LocalBoardSet.from_state(read_state(file, "the checkpoint"), options, **arguments)


def solve_board(boards, name="default"):
    boards.solve_boards([name], tol=1e-9)
    return boards.build_snapshot(name)
