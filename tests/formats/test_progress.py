"""Runs are merged only where a replay gives the same event times."""

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrank.common.errors import StreamrankError
from streamrank.formats.progress import (
    CheckpointLocation,
    OffsetRun,
    ProgressRecord,
    create_run,
    decode_progress,
    merge_runs,
)
from streamrank.formats.records import Records

times = st.integers(1, 6).map(float)
reads = st.lists(st.tuples(st.lists(times, max_size=3), times), min_size=1, max_size=6)


@given(reads)
def test_merged_runs_cap_every_timestamp_as_the_first_read_did(reads):
    runs, timestamps, expected = [], [], []
    for part_timestamps, read_time in reads:
        offsets = np.arange(len(part_timestamps)) + len(timestamps)
        timestamps += part_timestamps
        expected += [min(timestamp, read_time) for timestamp in part_timestamps]
        columns = [b""] * len(offsets), offsets, np.array(part_timestamps)
        run = create_run(Records("t", 0, *columns, len(timestamps), None, read_time=read_time))
        if runs and (merged := merge_runs(runs[-1], run)):
            runs[-1] = merged
        else:
            runs.append(run)

    for offset, timestamp in enumerate(timestamps):
        read_time = next(run.read_time for run in runs if offset < run.next_offset)
        assert min(timestamp, read_time) == expected[offset]


def test_runs_of_different_partitions_or_leader_epochs_are_not_merged():
    run = OffsetRun(0, 5, 100.0, False, 3)
    assert merge_runs(run, run._replace(next_offset=9, read_time=101.0)).next_offset == 9
    assert merge_runs(run, run._replace(partition=1)) is None
    assert merge_runs(run, run._replace(leader_epoch=4)) is None
    assert merge_runs(run, run._replace(topic="other")) is None
    assert merge_runs(run, run._replace(is_active=False)) is None


def test_the_largest_progress_record_fits_a_message_and_formats_1_and_2_are_read():
    runs = [OffsetRun(9999, 2**50, 1798911291.1878405, False, 99_999)] * 10_000
    copy = CheckpointLocation(0, 1, 0, 0, 0.0)
    runs[1:3] = OffsetRun(1, 5, topic="b"), OffsetRun(1, 5, topic="c", is_active=False)
    _, value = ProgressRecord("h", 1, "g", {}, 1, 1, 1, 1, {}, runs, copy, {}, False, []).encode()
    assert len(value) < 600_000
    assert decode_progress(value, "state").runs == runs

    fields = orjson.loads(value) | {"format": 1, "runs": [[2, 7]], "input_id": "i"}
    fields["offsets"] = {"t": {"2": 7}}
    del fields["topics"], fields["input_ids"]
    del fields["leader_epochs"], fields["has_stale_keys"], fields["hidden_marks"]
    progress = decode_progress(orjson.dumps(fields), "state")
    assert (progress.runs, progress.input_ids) == ([OffsetRun(2, 7, None, topic="t")], {"t": "i"})
    with pytest.raises(StreamrankError, match="is in format 3"):
        decode_progress(orjson.dumps(fields | {"format": 3}), "state")
