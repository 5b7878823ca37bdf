import io
import json
from contextlib import closing, suppress

import numpy as np
import pytest

from streamrank.formats import checkpoint
from streamrank.formats.checkpoint import CheckpointError, DamagedCheckpointError
from streamrank.persistence.checkpoints import CheckpointDirectory
from streamrank.state import State


def create_state(number):
    table = np.array([(1, 2.5)], [("slot", "i4"), ("wins", "f8")])
    arrays = {"file": np.arange(number), "head": table, "none": np.empty((0, 2))}
    return State({"number": number, "id": "é\0"}, arrays)


def is_same_state(a, b):
    return a.meta == b.meta and repr(a.arrays) == repr(b.arrays)


@pytest.fixture
def checkpoints(tmp_path):
    with closing(CheckpointDirectory(tmp_path / "new" / "state")) as opened:
        yield opened


def test_load_returns_the_latest_state(checkpoints):
    assert checkpoints.load_state() is None
    for number in (1, 2, 3):
        checkpoints.save_state(create_state(number))
        assert is_same_state(checkpoints.load_state(), create_state(number))


def test_no_damaged_byte_decodes_to_a_different_state():
    file = io.BytesIO()
    checkpoint.write_state(file, create_state(9))
    for index in range(file.tell()):
        damaged = bytearray(file.getvalue())
        damaged[index] ^= 1 << index % 8
        with suppress(DamagedCheckpointError):
            state = checkpoint.read_state(io.BytesIO(damaged), "copy")
            assert is_same_state(state, create_state(9))


def test_the_previous_checkpoint_replaces_a_damaged_one_and_is_kept(checkpoints, caplog):
    checkpoints.save_state(create_state(1))
    checkpoints.save_state(create_state(2))
    for _ in range(2):
        checkpoints.latest.write_bytes(checkpoints.latest.read_bytes()[:-40])
        assert is_same_state(checkpoints.load_state(), create_state(1))
        checkpoints.save_state(create_state(3))
    assert "checkpoint.npz is damaged" in caplog.text
    checkpoints.latest.write_bytes(b"")
    checkpoints.previous.write_bytes(b"")
    with pytest.raises(CheckpointError, match="Restore the state directory"):
        checkpoints.load_state()


def test_a_newer_format_is_rejected_without_fallback(checkpoints, monkeypatch):
    checkpoints.save_state(create_state(1))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 99)
        checkpoints.save_state(create_state(2))
    with pytest.raises(CheckpointError, match="has checkpoint format 99"):
        checkpoints.load_state()


def test_checkpoints_are_written_in_format_2(checkpoints):
    checkpoints.save_state(create_state(1))
    with np.load(checkpoints.latest) as archive:
        assert json.loads(archive["head"].tobytes())["format"] == 2


def test_a_full_disk_leaves_the_last_checkpoint(checkpoints):
    checkpoints.save_state(create_state(1))
    checkpoints.latest.with_suffix(".partial").symlink_to("/dev/full")
    with pytest.raises(CheckpointError, match="No space left"):
        checkpoints.save_state(create_state(2))
    assert is_same_state(checkpoints.load_state(), create_state(1))


def test_a_state_directory_is_locked_by_one_process(checkpoints):
    with pytest.raises(CheckpointError, match="another process is using"):
        CheckpointDirectory(checkpoints.latest.parent)
