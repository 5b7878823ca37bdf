"""The role state machine: its transition table, and the status that each role implies."""

import threading

import pytest

from streamrank.monitoring.status import ServiceStatus
from streamrank.pipeline.protocols import RecoverableError
from streamrank.pipeline.roles import Role
from streamrank.service.runner import run_with_retries


@pytest.mark.parametrize(
    "transition",
    ["FENCED LEADING", "FENCED STANDBY", "LEADING STANDBY", "LEADING STOPPING", "STOPPING LEADING"],
)
def test_a_transition_that_skips_a_restore_or_a_drain_is_rejected(transition):
    current, target = (Role[name] for name in transition.split())
    status = ServiceStatus(role=current)
    with pytest.raises(RuntimeError, match=f"from {current.name} to {target.name}"):
        status.set_role(target)
    assert status.role is current


def test_the_flags_follow_the_role_through_a_takeover_and_a_stop():
    status = ServiceStatus()
    for role, expected in [
        (Role.STANDBY, {"ready"}),
        (Role.LEADING, {"ready", "leader"}),
        (Role.FENCED, set()),
        (Role.RESTORING, set()),
        (Role.LEADING, {"ready", "leader"}),
        (Role.DRAINING, {"leader", "stopping"}),
        (Role.STOPPING, {"stopping"}),
    ]:
        status.set_role(role)
        assert {f for f in ("ready", "leader", "stopping") if getattr(status, f)} == expected


@pytest.mark.parametrize("failure", [{"commit_stalled": True}, {"broker_reachable": False}])
def test_a_leader_that_cannot_commit_is_not_ready(failure):
    assert not ServiceStatus(role=Role.LEADING, **failure).ready


def test_a_fenced_leader_restores_before_its_next_attempt():
    status, initial_roles = ServiceStatus(), []

    def run_attempt():
        initial_roles.append(status.role)
        if len(initial_roles) == 1:
            status.set_role(Role.LEADING)
            raise RecoverableError("fenced")

    run_with_retries(run_attempt, status, threading.Event())
    assert initial_roles == [Role.RESTORING, Role.RESTORING]
    assert status.counters.interruptions == 1
