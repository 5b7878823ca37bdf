"""When a follower may save a checkpoint during a replay."""

from types import SimpleNamespace

import pytest

from streamrank.formats.progress import (
    ChangelogPosition,
    CheckpointLocation,
    OffsetRun,
    ProgressRecord,
)
from streamrank.kafka.changelog.follower import ChangelogFollower
from streamrank.kafka.changelog.recovery import ChangelogCursor


@pytest.mark.parametrize("has_marker", [False, True])
def test_a_round_with_an_activity_marker_is_checkpointed_only_as_a_whole(has_marker):
    runs = [OffsetRun(0, 0, is_active=True if has_marker else None), OffsetRun(0, 5)]
    copy = CheckpointLocation(0, 1, 0, 0, 0.0)
    progress = ProgressRecord("history", 1, "group", {}, 1, 1, 1, 1, {}, runs, copy, {}, False, [])
    cursor = ChangelogCursor({}, SimpleNamespace(), 1, mark=ChangelogPosition("history", 0, 0))
    follower = ChangelogFollower(
        generation=1,
        recovery=SimpleNamespace(cursor=cursor),
        source=SimpleNamespace(replay_runs=lambda runs, _: [runs.popleft()]),
        topic=SimpleNamespace(name="state", position=0, read_progress=lambda *_: [(0, progress)]),
        sink=None,
        election=SimpleNamespace(is_elected=False),
    )

    follower.replay_batch(0, has_capacity=True)
    assert follower.prepare_checkpoint(has_pending_batch=False) == (not has_marker)
    follower.replay_batch(0, has_capacity=True)
    assert follower.prepare_checkpoint(has_pending_batch=True) == (not has_marker)
    assert cursor.mark.sequence == 0
    assert follower.prepare_checkpoint(has_pending_batch=False)
    assert cursor.mark.sequence == 1
