"""The pairwise likelihood: converts the counts of choice sets to counts of pairs.

The conversion is linear, and depends only on a set's ids and slots. So it commutes with addition,
retraction, decay and sharding. By Luce's choice axiom the pairs estimate the same weights, provided
that the pairs of a set are selected independently of its outcome:

- In a set with the no-choice item, every other member is paired with that item.
- In any other set, the members form a ring in the order of their ids' hashes, and each is paired
  with its nearest neighbours. The relation is symmetric, which an unbiased estimate requires.
"""

import logging
from collections.abc import Iterator

import numpy as np

from streamrank.common.array_types import Floats, Ints, RecordArray
from streamrank.common.jit import jit_inline, jit_kernel
from streamrank.storage.counts import Counts, allocate_counts, is_ranking, select_rows, slice_counts
from streamrank.storage.hashing import Words
from streamrank.storage.store import CountStore
from streamrank.storage.summation import LARGE_COUNT

log = logging.getLogger(__name__)

MAX_RIVALS = 8
CHUNK_PAIRS = 1 << 15
_HIGH_BITS = np.uint64(0xFFFFFFFFE0000000)  # a float64's sign, exponent and 24 significant bits


def log_conversion(name: str, max_set_members: int | None) -> None:
    text = "board %r has exceeded max_set_members=%s, and now uses the pairwise likelihood"
    log.info(text, name, max_set_members)


def convert_counts(store: CountStore, id_hashes: Words, counts: Counts) -> Iterator[Counts]:
    """Yield `counts` in chunks, with the sets of the pairwise boards converted to pairs.

    `id_hashes` is indexed by item. A chunk is valid until the next one is requested.
    """
    items, boards = store.arrays.items, store.arrays.boards
    is_converted = boards["is_pairwise"][items["board"][counts.members[counts.starts[:-1]]]]
    if not is_converted.any():
        yield counts
        return
    yield select_rows(counts, np.flatnonzero(~is_converted))[0]
    max_size = int(np.diff(counts.starts).max())
    capacity = max(min(CHUNK_PAIRS, MAX_RIVALS * len(counts.members)), MAX_RIVALS * max_size)
    output, sets = allocate_counts(capacity, capacity, 2 * capacity), np.flatnonzero(is_converted)
    for part in _split_large_counts(counts):
        index = 0
        while index < len(sets):
            set_count, chunk = _write_pairs(items, boards, id_hashes, part, sets[index:], output)
            index += set_count
            yield chunk


def _split_large_counts(counts: Counts) -> list[Counts]:
    """Split large wins into two terms whose products with a float32 are exact.

    A rounded product would leave an error after the retraction of a large weight.
    """
    wins = counts.set_wins
    if max(wins.max(), -wins.min()) < LARGE_COUNT:
        return [counts]
    high = np.where(abs(wins) < LARGE_COUNT, wins, (wins.view(np.uint64) & _HIGH_BITS).view(float))
    return [counts._replace(set_wins=high), counts._replace(set_wins=wins - high)]


@jit_kernel
def _write_pairs(
    items: RecordArray,
    boards: RecordArray,
    id_hashes: Words,
    counts: Counts,
    sets: Ints,
    output: Counts,
) -> tuple[int, Counts]:
    """Convert as many of `sets` as fit in `output`. Return their number, and the used output."""
    edge_count = pair_set_count = set_count = 0
    pairs = np.empty((len(output.winners), 2), np.int64)  # cells of `counts`: winner, loser
    pair_wins, pair_count = np.empty(len(pairs)), 0
    for row in sets:
        start, end = counts.starts[row], counts.starts[row + 1]
        if pair_count + MAX_RIVALS * (end - start) > len(pairs):
            break
        set_count += 1
        last_item = counts.members[end - 1]
        if last_item != boards[items[last_item].board].no_choice_index:
            pair_count = _select_rivals(id_hashes, counts, start, end, pairs, pair_wins, pair_count)
            continue
        for cell in range(start, end - 1):  # the no-choice item is always the last member
            for winner, loser in ((cell, end - 1), (end - 1, cell)):
                if counts.set_wins[winner]:
                    pairs[pair_count, 0], pairs[pair_count, 1] = winner, loser
                    pair_wins[pair_count] = counts.set_wins[winner]
                    pair_count += 1

    for pair in range(pair_count):
        winner, loser = pairs[pair, 0], pairs[pair, 1]
        first, last = min(winner, loser), max(winner, loser)
        last_item = counts.members[last]
        has_no_choice = last_item == boards[items[last_item].board].no_choice_index
        if has_no_choice or counts.slots[winner] or counts.slots[loser]:  # an edge has no slots
            index = 2 * pair_set_count
            for cell in (first, last):
                output.members[index], output.slots[index] = (
                    counts.members[cell],
                    counts.slots[cell],
                )
                output.set_wins[index] = pair_wins[pair] if cell == winner else 0.0
                index += 1
            pair_set_count += 1
            output.starts[pair_set_count] = index
        else:
            output.winners[edge_count] = counts.members[winner]
            output.losers[edge_count] = counts.members[loser]
            output.pair_wins[edge_count] = pair_wins[pair]
            edge_count += 1
    return set_count, slice_counts(output, edge_count, pair_set_count)


@jit_kernel
def _select_rivals(
    id_hashes: Words,
    counts: Counts,
    start: int,
    end: int,
    pairs: Ints,
    pair_wins: Floats,
    pair_count: int,
) -> int:
    """Append each winner's pairs in the set or ranking `start:end`. Return the new pair count.

    With k rivals, the weight 2 / (k + 1) makes the information equal the variance of the score
    function at equal strengths, so standard errors need no further factor.
    """
    size, is_ranked = end - start, is_ranking(counts, start)
    ring = np.argsort(id_hashes[counts.members[start:end]])
    # Row 0 has each member's ring position. Rows 1 and 2 link a removed position to the next and
    # the previous one, and any other position to itself.
    links = np.empty((3, size), np.int64)
    for position in range(size):
        links[0, ring[position]] = links[1, position] = links[2, position] = position
    removed_count = 0
    for winner in range(size):
        wins = counts.set_wins[start + winner]
        if wins == 0:
            continue
        # The winner of a ranking's stage is compared only with the members from its offset on.
        while is_ranked and removed_count < counts.opponent_offsets[start + winner]:
            position = links[0, removed_count]
            links[1, position], links[2, position] = (position + 1) % size, (position - 1) % size
            removed_count += 1
        rival_count = min(size - max(removed_count, 1), MAX_RIVALS)
        weight = wins * np.float32(2 / (rival_count + 1))
        for row, step, count in ((1, 1, rival_count - rival_count // 2), (2, -1, rival_count // 2)):
            position = links[0, winner]
            for _ in range(count):
                position = _find_remaining_position(links, row, (position + step) % size)
                pairs[pair_count, 0], pairs[pair_count, 1] = start + winner, start + ring[position]
                pair_wins[pair_count] = weight
                pair_count += 1
    return pair_count


@jit_inline
def _find_remaining_position(links: Ints, row: int, position: int) -> int:
    """Follow `links[row]` from `position` to one that is not removed, with path halving."""
    while links[row, position] != position:
        links[row, position] = links[row, links[row, position]]
        position = links[row, position]
    return position
