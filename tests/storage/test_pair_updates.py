"""Pair counts against a sparse matrix, through row scans, the hash index and bulk loading."""

import sys

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from streamrank.storage import arenas, edge_index
from streamrank.storage.bulk_load import load_pairs
from streamrank.storage.counts import allocate_counts, copy_counts
from streamrank.storage.store import CountStore
from streamrank.storage.updates import add_counts, label_components

ITEM_COUNT = 1500


def create_store():
    store = CountStore()
    store.add_board(None, 0.0, False, False)
    store.reserve_items(ITEM_COUNT)
    store.totals["items"] = ITEM_COUNT
    store.arrays.items["parent"][:ITEM_COUNT] = np.arange(ITEM_COUNT)
    return store


def create_counts(winners, losers, wins):
    columns = {"winners": winners.astype("u4"), "losers": losers.astype("u4")}
    return allocate_counts(0, 0, 0)._replace(**columns, pair_wins=wins.astype(float))


def sample_counts(rng, size, is_sorted=False):
    """Sample skewed winners, so that rows of every length occur. Ten items have no pair."""
    winners = ((ITEM_COUNT - 10) * rng.random(size) ** 3).astype(int)
    winners = np.sort(winners) if is_sorted else winners
    losers = (winners + rng.integers(1, ITEM_COUNT - 10, size)) % (ITEM_COUNT - 10)
    return create_counts(winners, losers, rng.choice([1, 2, 2**17], size, p=[0.6, 0.39, 0.01]))


def to_matrix(*batches):
    winners, losers, wins = map(np.concatenate, zip(*(batch[:3] for batch in batches), strict=True))
    return coo_array((wins, (winners, losers)), (ITEM_COUNT, ITEM_COUNT)).toarray()


def read_rows(rows):
    matrix = np.zeros((ITEM_COUNT, ITEM_COUNT))
    for item, (start, size, _) in enumerate(rows.spans[:ITEM_COUNT].tolist()):
        indices = rows.indices[start : start + size]
        assert len(np.unique(indices)) == size
        matrix[item, indices] = rows.counts[start : start + size]
    return matrix


def assert_store_equals(store, expected):
    np.testing.assert_array_equal(read_rows(store.arrays.won), expected)
    np.testing.assert_array_equal(read_rows(store.arrays.lost), expected.T)
    items, sizes = store.arrays.items[:ITEM_COUNT], store.arrays.won.spans["size"]
    np.testing.assert_array_equal(items["loss_total"], expected.sum(axis=0))
    np.testing.assert_array_equal(items["max_count"], np.maximum(expected, expected.T).max(axis=0))
    assert store.get_count("edges") == store.boards["entries"][0] == np.count_nonzero(expected)
    labels, nodes = np.empty(ITEM_COUNT, np.int32), np.arange(ITEM_COUNT, dtype=np.uint32)
    label_components(store.arrays.items, nodes, store.scratch, labels)
    np.testing.assert_array_equal(labels, connected_components(expected, directed=False)[1])
    index = store.edge_index
    is_pending = ~index.is_indexed & (sizes > edge_index.MAX_SCANNED_SIZE)
    assert index.status["key_count"] == sizes[index.is_indexed].sum()
    assert index.status["unindexed_entries"] == sizes[is_pending].sum()


@pytest.mark.parametrize("is_sorted", [False, True])
def test_counts_stay_exact_while_the_index_migrates(monkeypatch, is_sorted):
    monkeypatch.setattr(edge_index, "_MIN_MIGRATED_BUCKETS", 1)
    rng, store, batches, migration_count = np.random.default_rng(0), create_store(), [], 0
    for size in rng.integers(1, 1500, 300):
        batches.append(sample_counts(rng, size, is_sorted))
        before = edge_index.count_index_bytes(store.edge_index)
        limit = edge_index.estimate_index_growth(store.edge_index, store.get_count("edges"), size)
        add_counts(store, batches[-1])
        assert edge_index.count_index_bytes(store.edge_index) - before <= limit
        migration_count += len(store.edge_index.old_table) > 0
    assert migration_count > 3
    assert_store_equals(store, to_matrix(*batches))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems repack by copying")
@pytest.mark.parametrize("half_size", [1 << 10, 1 << 29])
def test_counts_stay_exact_while_the_arenas_are_compacted(monkeypatch, half_size):
    monkeypatch.setattr(arenas, "_MIN_MAPPED_ENTRIES", 1)
    monkeypatch.setattr(arenas, "_MIN_STEP_ENTRIES", 1)
    monkeypatch.setattr(arenas, "_MIN_HALF_ENTRIES", half_size)
    rng, store, batches, compacting_count = np.random.default_rng(2), create_store(), [], 0
    for size in rng.integers(1, 1500, 400):
        add_counts(store, counts := sample_counts(rng, size))
        batches.append(counts)
        compacting_count += arenas.is_compacting(store.arrays.lost)
    assert compacting_count > 20
    assert_store_equals(store, expected := to_matrix(*batches))
    store.defragment_rows()
    for rows in (store.arrays.won, store.arrays.lost):
        assert not arenas.is_compacting(rows)
        assert not arenas.is_fragmented(rows, store.get_count("edges"))
        assert arenas.count_allocated_entries(rows) < 3 * store.get_count("edges")
    assert_store_equals(store, expected)


def test_a_compaction_keeps_the_residuals_of_large_counts(monkeypatch):
    monkeypatch.setattr(arenas, "_MIN_MAPPED_ENTRIES", 1)
    store, winners = create_store(), np.arange(100)
    for wins in (0.1, 1e15):
        add_counts(store, create_counts(winners, winners + 1, np.full(100, wins)))
    for _ in range(3):
        store.replace_arrays(won=arenas.start_compaction(store.arrays.won, is_growing=True))
        arenas.advance_compaction(store.arrays.won)
    add_counts(store, create_counts(winners, winners + 1, np.full(100, -1e15)))
    np.testing.assert_allclose(read_rows(store.arrays.won)[winners, winners + 1], 0.1, rtol=1e-12)


@pytest.mark.parametrize("order", ["canonical", "shuffled", "duplicated"])
def test_a_loaded_store_equals_its_counts_and_accepts_updates(order):
    rng, source, store = np.random.default_rng(1), create_store(), create_store()
    add_counts(source, sample_counts(rng, 100_000))
    counts = copy_counts(source, np.array([0]), np.arange(ITEM_COUNT, dtype=np.uint32), True)
    rows = np.arange(len(counts.winners))
    rows = {"canonical": rows, "shuffled": rng.permutation(rows), "duplicated": rows.repeat(2)}
    counts = create_counts(*(column[rows[order]] for column in counts[:3]))
    load_pairs(store, counts)
    assert_store_equals(store, to_matrix(counts))
    assert store.edge_index.is_indexed.any() == (order != "canonical")
    add_counts(store, later_counts := sample_counts(rng, 50_000))
    assert_store_equals(store, to_matrix(counts, later_counts))
