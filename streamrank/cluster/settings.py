"""Validates settings and stored states for use with Ray."""

from collections.abc import Iterator

from streamrank.boards.sharded_state import split_for_workers
from streamrank.cluster.shard import Shard, ShardConfig
from streamrank.common.errors import OptionError
from streamrank.config.model_options import ModelOptions
from streamrank.config.settings import Settings
from streamrank.state import State


def build_shard_config(settings: Settings) -> ShardConfig:
    """Return the workers' configuration. Rejects options that are not a sum over shards."""
    board_options = {f" on board {name!r}": options for name, options in settings.boards.items()}
    for location, options in {"": settings.model, **board_options}.items():
        for option, reason in _find_unsupported_options(options):
            raise OptionError(f"--ray cannot be used with {option}{location}: {reason}")
    return ShardConfig(settings.model, settings.boards, settings.store)


def check_shards(settings: Settings, state: State) -> int:
    """Load each shard of a task's `state` in this process, and return the shard count."""
    config = build_shard_config(settings)
    counts = State(state.meta["boards"], state.arrays)
    shard_states = split_for_workers(counts, settings.cluster.workers)
    for shard_state in shard_states:
        Shard(config, None, shard_state)
    return len(shard_states)


def _find_unsupported_options(options: ModelOptions) -> Iterator[tuple[str, str]]:
    if options.is_dynamic:
        yield 'half_life="auto"', "it applies events in order, in one process. Set a duration"
    if options.set_prior:
        yield "set_prior", "it would be added once per worker that stores a set. Use prior"
    if options.prior == 0:
        yield "prior=0", "workers cannot check that the scores are finite. Set a small prior"
    if options.solver != "accelerated":
        yield f"solver={options.solver}", "for the same estimate, set estimator=asr"
