"""Settings and inputs that Ray mode does not support are rejected before a cluster starts."""

import socket
from contextlib import closing
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

from streamrank.batch.cluster_fit import create_file_jobs
from streamrank.boards import LocalBoardSet
from streamrank.boards.sharded_state import split_for_workers
from streamrank.cli import main
from streamrank.common.errors import OptionError, StreamrankError
from streamrank.files.sources import InputReader
from streamrank.persistence.checkpoints import CheckpointDirectory
from streamrank.state import State
from tests.cluster.shards import InProcessShardGroup


def assert_fails(message, *arguments, **streams):
    result = CliRunner().invoke(main, list(map(str, arguments)), **streams)
    assert result.exit_code != 0
    assert message in result.stderr


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "games.jsonl"
    path.write_text('{"winner": "a", "loser": "b"}\n')
    return path


@pytest.mark.parametrize(
    ("flag", "option"),
    [
        ("--set-prior=0.2", "set_prior"),
        ("--prior=0", "prior=0"),
        ("--solver=power", "solver=power"),
    ],
)
def test_options_that_are_not_a_sum_over_shards_are_rejected(path, flag, option):
    assert_fails(f"--ray cannot be used with {option}:", "fit", path, "--ray=local", flag)


def test_an_unsupported_board_override_is_rejected(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("[boards.shop]\nset_prior = 0.2\n")
    flags = "-b", "127.0.0.1:9092", "-t", "games", "--ray=local", "--config", config
    assert_fails("set_prior on board 'shop'", "run", *flags)


def test_input_that_cannot_be_partitioned_is_rejected(path):
    assert_fails("cannot be a pipe", "fit", "-", "--ray=local", input=path.read_bytes())
    assert_fails("cannot follow --input", "run", "--input", path, "--ray=local")


def test_an_invalid_or_unreachable_address_is_rejected(path):
    assert_fails("HOST:PORT, and is neither auto nor local", "fit", path, "--ray=4")
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        message = f"could not connect to a Ray cluster at {address}"
        assert_fails(message, "fit", path, "--ray", address)


def test_workers_without_ray_is_rejected(path):
    assert_fails("workers needs ray", "fit", path, "--workers=2")


def test_a_sharded_state_requires_at_least_as_many_workers():
    shards = InProcessShardGroup(3)
    sharded = shards.export_state()
    assert len(split_for_workers(sharded, 4)) == 3
    with pytest.raises(OptionError, match="sharded across 3 workers"):
        split_for_workers(sharded, 2)
    with pytest.raises(OptionError, match="sharded across 3 workers"):
        LocalBoardSet.from_state(sharded, *shards.model)
    with pytest.raises(OptionError, match="without --ray"):
        split_for_workers(LocalBoardSet(*shards.model).export_state(), 2)


def test_check_opens_a_sharded_checkpoint_as_the_service_would(path):
    sharded = InProcessShardGroup(3).export_state()
    meta = {"boards": sharded.meta, "offsets": {}, "version": 7, "most_parts": {}}
    with closing(CheckpointDirectory(path.parent / "state")) as checkpoints:
        checkpoints.save_state(State(meta, sharded.arrays))
    command = ["check", f"--input={path}", f"--state-dir={path.parent / 'state'}", "--ray=local"]
    assert "version 7, 3 shards" in CliRunner().invoke(main, [*command, "--workers=3"]).stdout
    assert "sharded across 3 workers" in CliRunner().invoke(main, [*command, "--workers=2"]).stdout


def test_a_worker_rejects_a_file_with_a_different_size(path):
    shards = InProcessShardGroup(1)
    (job,) = create_file_jobs(InputReader(path), shards.model, 1)
    path.write_text(path.read_text() * 2)
    with pytest.raises(StreamrankError, match="the same finished file"):
        job(shards[0].boards)
