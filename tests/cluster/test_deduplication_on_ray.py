"""Shared de-duplication and reconciliation of retractions, between real Ray actors."""

from streamrank.cluster.boards import ShardedBoardSet
from streamrank.cluster.runtime import connect_to_cluster
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.config.cluster_options import ClusterOptions
from streamrank.config.model_options import ModelOptions, StoreOptions
from streamrank.events import decode_events
from tests import oracle

START = 1e9


def test_corrections_limits_and_huge_retractions_work_across_workers(ray_address):
    config = ShardConfig(ModelOptions(half_life=600), {}, StoreOptions(max_items=3))
    huge = {"winner": "a", "loser": "b", "weight": 1.8e12, "ts": START + 3000, "id": 1}
    correction = huge | {"weight": 900.3, "ts": START}
    other = {"winner": "b", "loser": "a", "weight": 100.7, "ts": START}
    new_items = {"winner": "c", "loser": "d", "ts": START, "id": 2}
    with connect_to_cluster(ClusterOptions(ray=ray_address, workers=2)):
        from streamrank.cluster.worker_pool import WorkerPool  # imports Ray

        pool = WorkerPool(config, 2)

        def apply_events(worker, events, cap):
            batch = decode_events(events, cap)
            applied = pool.call_shard(
                worker, Shard.run_job, lambda boards: boards.apply_events(batch)
            )
            return [rejection.reason for rejection in applied.rejections]

        try:
            first = [huge, other, correction | {"id": None}, new_items]
            assert apply_events(0, first, START) == ["limit"]
            assert apply_events(1, [correction], START) == ["conflict"]
            second = [huge | {"retract": True}, correction, huge, new_items | {"loser": "a"}]
            assert apply_events(1, second, START + 500) == []
            boards = ShardedBoardSet(config, pool)
            boards.solve_boards(["default"], tol=1e-9)
            expected = oracle.fit_scores(
                [other, correction, correction, new_items | {"loser": "a"}]
            )
            assert oracle.compute_max_error(boards.build_snapshot("default"), expected) < 1e-7
        finally:
            pool.close()
