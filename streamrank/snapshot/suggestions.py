"""Selection of the most informative pairs to compare next."""

import heapq

import numpy as np

from streamrank.common.array_types import Floats, Ints

_WINDOW_RADIUS = 32  # opponent candidates on each side of an item, in score order


def suggest_pairs(
    scores: Floats, variances: Floats, components: Ints, k: int, top: int | None
) -> Ints:
    """Select up to `k` distinct pairs of indices, the most informative first.

    The item with the highest priority is paired with the opponent that removes the most weighted
    variance. Both variances are then reduced by the expected amount, so a batch covers many items.
    """
    variances = np.maximum(variances, 1e-12)
    costs = _compute_variance_costs(scores, variances, top)
    pool_size = min(len(scores), 2 * k + 2 * _WINDOW_RADIUS)
    if pool_size < 2:
        return np.zeros((0, 2), np.int64)
    pool = np.argpartition(-costs * variances**2, pool_size - 1)[:pool_size]
    pool = pool[np.argsort(scores[pool], kind="stable")]
    scores, variances = scores[pool], variances[pool]
    costs, components = costs[pool], components[pool]
    heap = [(-priority, item) for item, priority in enumerate((costs * variances**2).tolist())]
    heapq.heapify(heap)
    opponents: list[list[int]] = [[item] for item in range(pool_size)]
    pairs: list[tuple[int, int]] = []
    while heap and len(pairs) < k:
        priority, item = heapq.heappop(heap)
        if -priority > costs[item] * variances[item] ** 2 * (1 + 1e-9):
            continue  # a stale entry: the item was pushed again with a lower priority
        radius = _WINDOW_RADIUS + len(opponents[item])
        window = slice(max(item - radius, 0), item + radius + 1)
        information = 1 / (2 + 2 * np.cosh(np.minimum(abs(scores[window] - scores[item]), 50)))
        reductions = information / (1 + information * (variances[window] + variances[item]))
        gains = reductions * (costs[window] * variances[window] ** 2 - priority)
        gains[components[window] != components[item]] *= 4  # it would also join two components
        gains[[m - window.start for m in opponents[item] if window.start <= m < window.stop]] = -1
        best = int(gains.argmax())
        if gains[best] < 0:
            continue
        opponent = window.start + best
        pairs.append((item, opponent))
        for index, other_index in ((item, opponent), (opponent, item)):
            opponents[index].append(other_index)
            variances[index] *= 1 - reductions[best] * variances[index]
            heapq.heappush(heap, (-costs[index] * variances[index] ** 2, index))
    return pool[np.array(pairs, np.int64).reshape(-1, 2)]


def _compute_variance_costs(scores: Floats, variances: Floats, top: int | None) -> Floats:
    """Compute the cost of one unit of each item's variance."""
    if top is None or top >= len(scores):
        return np.ones(len(scores))
    # The cost of misclassifying an item is proportional to its density at the cutoff.
    cutoff = np.partition(scores, [-top - 1, -top])[[-top - 1, -top]].mean()
    density = np.exp(-np.minimum((scores - cutoff) ** 2 / (2 * variances), 200))
    floor = 0.1 * (scores > cutoff)  # the order within the top matters too
    return np.maximum(density, floor) / np.sqrt(variances)  # type: ignore[no-any-return]
