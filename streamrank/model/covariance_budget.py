"""The memory that a service spends on the score covariances of its boards.

A board keeps its exact covariance, whose size is quadratic, if that fits in an equal share of the
total or in the allowance for its entries. Otherwise it keeps the low-rank form.
"""

from streamrank.model.uncertainty import MAX_EXACT_SIZE

TOTAL_COVARIANCE_BYTES, _BYTES_PER_ENTRY = 32 << 20, 8


def compute_covariance_limit(board_count: int, entry_count: int) -> int:
    """Return the most bytes for the exact covariance of one board that has `entry_count`."""
    return max(TOTAL_COVARIANCE_BYTES // board_count, _BYTES_PER_ENTRY * entry_count)


def estimate_covariance_bytes(board_count: int, item_count: int, entry_count: int) -> int:
    """Return an upper estimate of the exact covariances that one refresh of all boards creates."""
    max_size = min(item_count, MAX_EXACT_SIZE)
    unlimited_bytes = 2 * max_size * min(item_count, board_count * max_size)
    return min(unlimited_bytes, TOTAL_COVARIANCE_BYTES + _BYTES_PER_ENTRY * entry_count)
