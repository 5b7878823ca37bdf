"""The roles of a service instance, and the transitions between them."""

from enum import Enum, auto


class Role(Enum):
    RESTORING = auto()  # loads a checkpoint and replays committed rounds
    STANDBY = auto()  # has caught up, follows the leader and publishes nothing
    LEADING = auto()  # reads new input and commits rounds
    DRAINING = auto()  # a stopping leader: commits its last rounds and reads no input
    FENCED = auto()  # lost leadership or failed: commits nothing and discards its counts
    STOPPING = auto()  # publishes nothing and exits, after a last checkpoint if one is due


TRANSITIONS: dict[Role, set[Role]] = {
    Role.RESTORING: {Role.STANDBY, Role.LEADING, Role.FENCED, Role.STOPPING},
    Role.STANDBY: {Role.LEADING, Role.FENCED, Role.STOPPING},
    Role.LEADING: {Role.DRAINING, Role.FENCED},
    Role.DRAINING: {Role.STOPPING, Role.FENCED},
    # A leader's counts are one round ahead of the commit, so it must restore before it follows.
    Role.FENCED: {Role.RESTORING, Role.STOPPING},
    Role.STOPPING: {Role.FENCED},  # the last checkpoint failed
}


def validate_transition(current: Role, target: Role) -> None:
    """Raise RuntimeError unless `target` is `current` or one of its successors in TRANSITIONS."""
    if target is not current and target not in TRANSITIONS[current]:
        raise RuntimeError(f"invalid role transition from {current.name} to {target.name}")
