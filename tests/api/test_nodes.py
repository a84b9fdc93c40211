"""Which nodes a job avoids, and what its pods come to request."""

import pytest

from rljob_api.lifecycle import Cause
from rljob_api.protocol import Checkup, Outcome, Report
from rljob_api.status import Needs
from tests.api.test_lifecycle import Life, end, server, trainer
from tests.operator.team import DECOUPLED, TWO_PODS


def avoided(life):
    return [(each.name, each.barred) for each in life.status.avoided_nodes]


def fail_in_turn(*failures):
    """In each attempt trainer 1 ends first, on this node and in this way, and trainer 0 follows."""
    life = Life(**TWO_PODS, backoffLimit=9)
    for attempt, (node, ending, reason) in enumerate(failures):
        life.at(now := 1000 * attempt)
        first = trainer(1, attempt, node=node, **end(ending, now + 1, reason))
        life.at(now + 5, trainer(0, attempt, node="good", **end("retry", now + 4, "PeerLost")), first)
    return life


KILLED = ("a", "retry", "Killed")


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ([KILLED], []),
        ([KILLED, KILLED], [("a", False)]),
        ([KILLED, ("b", "retry", "Killed"), KILLED], []),
        ([KILLED, ("a", "preempted", "Evicted"), KILLED], []),
        (2 * [("a", "retry", "Unreachable")], []),
        ([("a", "retry", "DeviceFault")], [("a", True)]),
        ([KILLED, KILLED, ("a", "retry", "DeviceFault"), KILLED], [("a", True)]),
    ],
)
def test_a_node_is_avoided_for_a_broken_device_or_for_failing_first_twice_running(failures, expected):
    assert avoided(fail_in_turn(*failures)) == expected


def test_a_job_that_finds_no_other_node_says_so_and_a_suspension_forgives():
    life = fail_in_turn(("a", "retry", "DeviceFault"))
    life.at(100)
    life.at(101, *(trainer(number, 1, up=False, waiting=Cause("Unschedulable", "No room.")) for number in (0, 1)))
    assert life.status.message.startswith("No room. The job keeps off a,")
    life.spec["suspend"] = True
    life.at(102)
    assert not avoided(life)


def test_a_servers_node_is_judged_too():
    life = Life(**DECOUPLED)
    life.at(1, trainer(), server(0), server(1, node="b", **end("retry", 1, "DeviceFault")))
    assert (avoided(life), life.status.restarts) == ([("b", True)], 0)


@pytest.mark.parametrize(("nodes", "restarts"), [("ab", 1), ("aa", 0), (("", ""), 0)])
def test_a_slow_node_is_left_once_and_at_no_cost(nodes, restarts):
    life, report = Life(**TWO_PODS), Report(checkup=Checkup(network="Gloo", slow_trainers={1: 3.5}))
    for now in (100, 200):
        if life.status.phase == "Restarting":
            life.at(now)
        attempt = life.status.attempt
        life.at(now + 1, trainer(0, attempt, node=nodes[0], report=report), trainer(1, attempt, node=nodes[1]))
    assert (life.status.restarts, life.status.failures, life.status.network) == (restarts, 0, "Gloo")
    assert avoided(life) == restarts * [("b", False)]


def test_larger_needs_make_all_pods_again_at_no_cost_but_only_once():
    life, needs = Life(**DECOUPLED), dict.fromkeys(("trainer", "generation"), Needs(memory=1 << 36, disk=1 << 37))
    resized = {"ended_at": 1, "outcome": Outcome(ending="retry", reason="Resized", time=1, needs=needs)}
    life.at(1, trainer(**resized), server(0), server(1))
    life.at(100)
    assert (life.status.needs, life.status.failures, life.wanted) == (needs, 0, ["g1.0", "g1.1", "t1.0"])
    life.at(101, trainer(0, 1, **resized))
    assert life.status.failures == 1
