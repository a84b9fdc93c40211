"""The fleet's size: its rules one by one, and whole jobs in simulation."""

from dataclasses import replace
from itertools import pairwise

import pytest

from rljob_api.errors import ManifestError
from rljob_api.lifecycle import Cause
from rljob_api.plan import make_plan
from rljob_api.protocol import Load, Report
from rljob_api.validation import parse_spec
from tests.api.test_lifecycle import Life, end, server, trainer
from tests.operator.team import manifest
from tests.support.fleet_simulation.job import Job, best_fixed
from tests.support.fleet_simulation.workloads import Workload, drawn

AUTOSCALED = {
    "allocation": "hf.d2m1p1+d8m1p1",
    "batchSize": 16,
    "generation": {"autoscale": {"minReplicas": 1, "maxReplicas": 4}},
}
# Of 100 s the trainer waits 90, for tokens that take ten times as long as they could.
STARVED = Load(
    servers=2,
    batches=10,
    seconds=100,
    waiting_seconds=90,
    late_seconds=90,
    generating_seconds=90,
    longest_tokens=900,
    token_seconds=0.1,
    fastest_token_seconds=0.01,
)
IDLE = {"waiting_seconds": 1, "late_seconds": 1, "generating_seconds": 1, "longest_tokens": 90, "token_seconds": 0.011}
UNPLACED = {"up": False, "waiting": Cause("Queued", "Waiting for its turn in the queue.")}
SHORT = Workload(steps=60, groups=16, first_servers=2, max_servers=12, startup_seconds=60)


def running(**spec):
    life = Life(**AUTOSCALED | spec)
    life.at(0, trainer(placed_at=0, report=Report(total_steps=1000)))
    return life


def look(life, now, servers, step=10, **changes):
    """`servers` are workers, or how many are placed."""
    servers = [server(n, placed_at=0) for n in range(servers)] if isinstance(servers, int) else servers
    load = STARVED.model_copy(update={"servers": sum(each.up for each in servers)} | changes)
    life.at(now, trainer(placed_at=0, report=Report(step=step, total_steps=1000, load=load)), *servers)
    return life.status.autoscale.replicas, life.status.autoscale.reason


def test_it_grows_to_its_limit_and_then_says_why_it_stops():
    life = running()
    assert look(life, 100, 2, batches=0) == (2, "")
    assert look(life, 1000, 2) == (4, "ScaledUp")
    assert life.wanted == ["g0.0", "g0.1", "g0.2", "g0.3", "t0.0"]
    assert look(life, 2000, 4, token_seconds=0.05) == (4, "AtMaxReplicas")


def test_it_stops_at_the_groups_that_the_staleness_bound_allows():
    life = running(batchSize=3)
    look(life, 100, 2, batches=0)
    assert look(life, 1000, 2) == (3, "ScaledUp")
    assert look(life, 2000, 3, token_seconds=0.05) == (3, "StalenessBound")


def test_no_server_is_added_that_would_start_too_late_to_repay_it():
    for step, replicas in ((10, 4), (993, 2)):
        life = running()
        look(life, 600, 2, batches=0)
        assert (look(life, 1000, 2, step)[0], life.status.autoscale.startup_seconds) == (replicas, 600)


def test_a_change_is_not_undone_within_three_startups():
    life = running()
    look(life, 100, 2, batches=0)
    look(life, 1000, 2)
    grown = [server(n, placed_at=1000) for n in range(4)]
    look(life, 1300, grown, batches=0)
    assert look(life, 1899, grown, **IDLE)[0] == 4
    assert look(life, 1900, grown, **IDLE) == (1, "ScaledDown")


def test_servers_without_a_machine_stop_growth_and_are_the_first_to_go():
    life = running(allocation="hf.d3m1p1+d8m1p1")
    servers = [server(0, **UNPLACED), server(1, **UNPLACED), server(2, placed_at=0)]
    assert look(life, 1000, servers) == (3, "ServersNotPlaced")
    assert look(life, 2000, servers, **IDLE) == (1, "ScaledDown")
    assert (life.wanted, life.status.ready_replicas) == (["g0.2", "t0.0"], 1)


def test_growth_that_brings_no_faster_tokens_is_taken_back_and_not_soon_repeated():
    life = running()
    look(life, 100, 2, batches=0)
    look(life, 1000, 2)
    assert look(life, 2000, 4, step=20) == (2, "ScaledDown")
    assert "no faster with 4 than with 2" in life.status.autoscale.message
    assert [look(life, 100 * step, 2, step)[0] for step in (39, 40)] == [2, 4]


def test_a_restarted_trainer_that_finds_no_machine_gets_the_servers():
    life, servers = running(), [server(n, placed_at=0) for n in range(2)]
    look(life, 100, servers, batches=0)
    life.at(200, trainer(**end("preempted", 200)), *servers)
    life.at(210, *servers)
    assert life.at(211, trainer(0, 1, **UNPLACED), *servers).wake_at == 270
    life.at(270, trainer(0, 1, **UNPLACED), *servers)
    assert life.wanted == ["g0.0", "t1.0"]


def test_replicas_pause_it_and_new_limits_hold_at_once():
    life = running()
    limits = AUTOSCALED["generation"]
    life.spec["generation"] = limits | {"replicas": 6}
    life.at(1)
    assert (life.status.replicas, life.status.autoscale) == (6, None)
    life.spec["generation"] = limits
    assert look(life, 2, 6, batches=0) == (4, "ScaledDown")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"allocation": "d8m1p1"}, r"spec\.generation\.autoscale: it needs generation servers"),
        ({"generation": {"autoscale": {"minReplicas": 3, "maxReplicas": 2}}}, r"maxReplicas: is less than minReplicas"),
        ({"generation": {"autoscale": {"minReplicas": 0, "maxReplicas": 2}}}, r"minReplicas: must be greater"),
    ],
)
def test_bad_limits_are_refused(spec, message):
    with pytest.raises(ManifestError, match=message):
        parse_spec(manifest("job", **AUTOSCALED | spec)["spec"])


def test_the_first_size_is_the_allocations_within_the_limits():
    spec = AUTOSCALED | {"generation": {"autoscale": {"minReplicas": 3, "maxReplicas": 8}}}
    plan = make_plan(parse_spec(manifest("job", **spec)["spec"]))
    assert (plan.generation_replicas, plan.most_generation_replicas) == (3, 8)


def sizes(job):
    return [servers for _, servers, reason in job.decisions if reason.startswith("Scaled")]


def turns(sizes):
    directions = [after > before for before, after in pairwise(sizes)]
    return sum(one != other for one, other in pairwise(directions))


def test_in_simulation_it_follows_completions_that_lengthen():
    # Attention makes generating grow faster than training does.
    workload = replace(SHORT, first_tokens=300, growth=12, cached_seconds=3e-7)
    assert Job(workload).run().status.replicas > Job(replace(workload, growth=1)).run().status.replicas


@pytest.mark.parametrize("slow", [{"reward_seconds": 60, "reward_concurrency": 4}, {"turns": 4, "tool_seconds": 400}])
def test_in_simulation_it_does_not_grow_for_rewards_or_tools(slow):
    job = Job(replace(SHORT, first_servers=1, **slow)).run()
    assert [reason for *_, reason in job.decisions] == ["SlowRewardsOrTools"]


@pytest.mark.parametrize("seed", range(3))
def test_in_simulation_a_steady_load_settles(seed):
    moves = [2, *sizes(Job(replace(SHORT, seed=seed, steps=150, growth=1, first_tokens=2000, staleness=seed)).run())]
    assert turns(moves) <= 1 and len(moves) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_in_simulation_it_costs_little_more_than_the_best_fixed_fleet(seed):
    workload = drawn(seed)
    job = Job(workload).run()
    assert job.device_seconds <= 1.1 * best_fixed(workload)[1]
    assert turns([workload.first_servers, *sizes(job)]) <= 3
