"""The life cycle's rules, one by one, on a clock that the test turns."""

import pytest

from rljob_api.lifecycle import Cause, Obstacle, Worker, WorkerId, decide, refuse
from rljob_api.plan import make_plan
from rljob_api.protocol import Outcome, Report
from rljob_api.status import JobStatus
from rljob_api.validation import parse_spec
from tests.operator.team import DECOUPLED, TWO_PODS, manifest


def trainer(number=0, attempt=0, **state):
    return Worker(WorkerId("trainer", number, attempt), **{"up": True, **state})


def server(number=0, attempt=0, **state):
    return Worker(WorkerId("generation", number, attempt), **{"up": True, **state})


def end(ending, at, reason="Cause", message="words", seen=None):
    return {"ended_at": seen or at, "outcome": Outcome(ending=ending, reason=reason, message=message, time=at)}


class Life:
    def __init__(self, **spec):
        self.spec, self.status = spec, JobStatus()
        self.at(0)

    def at(self, now, *workers, **options):
        """The status goes through JSON, as it does between two looks of the operator."""
        spec = parse_spec(manifest("job", **self.spec)["spec"])
        decision = decide(spec, make_plan(spec), self.status, workers, now, **options)
        self.status = JobStatus.model_validate(decision.status.as_json())
        assert self.status == decision.status
        self.wanted = sorted(f"{role[0]}{attempt}.{number}" for role, number, attempt in decision.workers)
        return decision

    @property
    def state(self):
        return self.status.phase, self.status.reason


def test_all_workers_are_wanted_together_and_phases_follow_the_trainer():
    life = Life(**DECOUPLED)
    assert life.wanted == ["g0.0", "g0.1", "t0.0"]
    life.at(1, trainer(report=Report(activity="downloading")))
    assert (life.status.phase, life.status.progress.activity) == ("Starting", "downloading")
    life.at(2, trainer(report=Report(step=1, total_steps=4, metrics={"loss": 1 / 3, "kl": float("nan")})))
    assert (life.status.phase, life.status.progress.metrics) == ("Running", {"loss": 0.333333})
    life.at(3, trainer())
    assert (life.status.phase, life.status.progress.step) == ("Running", 1)


def test_delays_grow_and_servers_stay_up_until_the_limit_is_passed():
    life, now, delays = Life(**DECOUPLED), 10, []
    for attempt in range(3):
        failed = trainer(0, attempt, **end("retry", now))
        wake_at = life.at(now, failed, server(0), server(1)).wake_at
        delays.append(wake_at - now)
        life.at(wake_at - 0.1, failed, server(0), server(1))
        assert (life.status.phase, life.wanted) == ("Restarting", ["g0.0", "g0.1", f"t{attempt}.0"])
        life.at(now := wake_at, failed, server(0), server(1))
        assert f"t{attempt + 1}.0" in life.wanted
    life.at(now, failed, trainer(0, 3, **end("retry", now)), server(0), server(1))
    assert (delays, life.status.restarts) == ([5, 10, 20], 3)
    assert (life.state, life.wanted) == (("Failed", "BackoffLimitExceeded"), ["t3.0"])


def fail_after(life, checkpoints):
    """One attempt for each of these checkpoints, which fails when it has reported that one."""
    for attempt, step in enumerate(checkpoints):
        report, now = Report(step=step + 3, total_steps=100, checkpoint_step=step or None), 1000 * attempt
        life.at(now)
        life.at(now + 1, trainer(0, attempt, report=report, **end("retry", now + 1)))
    return life.status


def test_by_default_every_failure_counts_and_the_message_names_the_setting():
    status = fail_after(Life(), [10, 20, 30, 40])
    assert (status.reason, status.failures) == ("BackoffLimitExceeded", 4)
    assert status.message.startswith("Failure 4, with a backoffLimit of 3. Cause: trainer 0: words")
    assert "forgiveFailuresAfterCheckpoint: true" in status.message


@pytest.mark.parametrize(
    ("checkpoints", "phase", "failures"),
    [
        ([10, 20, 30, 40, 50, 60], "Restarting", 1),
        ([0, 0, 0, 2, 2, 2], "Restarting", 3),
        ([0, 0, 0, 0], "Failed", 4),
        ([10, 20, 20, 20, 20], "Failed", 4),
        ([20, 10, 20, 10], "Failed", 4),  # the one of step 20 is damaged each time
    ],
)
def test_only_a_new_checkpoint_forgives_failures(checkpoints, phase, failures):
    status = fail_after(Life(forgiveFailuresAfterCheckpoint=True), checkpoints)
    assert (status.phase, status.failures) == (phase, failures)
    assert phase != "Failed" or status.message.startswith("Failure 4 with no new checkpoint in between")


def test_forgiveness_can_be_turned_on_for_a_job_that_an_earlier_release_began():
    life = Life()
    fail_after(life, [10, 10, 10]).last_failure.checkpoint_step = None
    life.spec["forgiveFailuresAfterCheckpoint"] = True
    life.at(5000)
    for checkpoint, failures in ((10, 3), (20, 0)):
        life.at(5001, trainer(0, 3, report=Report(step=checkpoint, total_steps=100, checkpoint_step=checkpoint)))
        assert (life.status.failures, life.status.restarts) == (failures, 3)


def test_the_status_never_pairs_a_step_with_another_steps_metrics_or_loses_the_reward():
    life, many = Life(), {f"reward/judge/{number}": 0.0 for number in range(100)}
    life.at(1, trainer(report=Report(step=14, total_steps=20, metrics=many | {"reward": 0.9, "loss": 2})))
    life.at(2, trainer(report=Report(step=14, total_steps=20)))
    assert {"reward": 0.9, "loss": 2}.items() <= life.status.progress.metrics.items()
    life.at(3, trainer(report=Report(step=10, total_steps=20)))
    assert life.status.progress.metrics == {}


def test_a_pod_that_is_being_created_does_not_hide_one_that_is_stuck():
    life = Life(**TWO_PODS | {"allocation": "hf.d2+d2"})
    causes = enumerate([Cause("ContainerCreating", "Pulling."), Cause("Unschedulable", "No GPU.")])
    life.at(1, *(role(number, up=False, waiting=cause) for number, cause in causes for role in (trainer, server)))
    assert life.status.reason == life.status.condition("ServersReady").reason == "Unschedulable"


def test_the_first_failure_is_reported_even_when_it_is_seen_last():
    life, timeout = Life(**TWO_PODS), trainer(0, **end("retry", 12, "Timeout"))
    assert life.at(12, timeout, trainer(1)).wake_at == 22
    assert life.status.restarts == 0
    life.at(14, timeout, trainer(1, **end("retry", 11, "OutOfMemory", seen=14)))
    assert (life.status.last_failure.reason, life.status.message) == ("OutOfMemory", "trainer 1: words")


def test_what_follows_a_preemption_is_not_counted():
    life = Life(**TWO_PODS, backoffLimit=0)
    life.at(9, trainer(0, **end("retry", 8)), trainer(1, **end("preempted", 7, "Evicted")))
    assert (life.state, life.status.restarts, life.status.failures) == (("Restarting", "Evicted"), 1, 0)


def test_an_error_that_no_retry_mends_fails_at_once():
    life = Life(**TWO_PODS)
    life.at(9, trainer(0, **end("retry", 7)), trainer(1, **end("failed", 8, "not <one> word")))
    assert (life.state, life.wanted) == (("Failed", "WorkerFailed"), ["t0.0", "t0.1"])
    assert [each.type for each in life.status.conditions if each.status == "True"] == ["Failed", "Stalled"]


def test_a_dead_node_delays_the_next_attempt_only_so_long():
    life = Life()
    assert life.at(10, trainer(silent_since=10)).wake_at == 130
    assert life.at(130, trainer(silent_since=10)).frozen == {WorkerId("trainer", 0, 0)}
    stuck = trainer(silent_since=10, kill_at=160)
    assert (life.at(200, stuck).wake_at, life.state, life.wanted) == (220, ("Restarting", "Unresponsive"), [])
    assert (life.at(220, stuck).abandoned, life.wanted) == ({stuck.id}, ["t1.0"])


def test_the_start_up_deadline_leaves_out_the_wait_for_a_node():
    life = Life(**TWO_PODS, startupDeadlineSeconds=60)
    assert life.at(5000, trainer(0, up=False), trainer(1, up=False)).wake_at is None
    workers = trainer(0, placed_at=6000), trainer(1, up=False, waiting=Cause("ImagePullFailed", "No such tag."))
    assert life.at(6001, *workers).wake_at == 6060
    life.at(6060, *workers)
    assert life.state == ("Restarting", "StartupDeadlineExceeded")
    assert "No such tag." in life.status.message


def test_the_active_deadline_starts_again_on_resume_and_the_ttl_runs_from_the_end():
    life = Life(activeDeadlineSeconds=100, ttlSecondsAfterFinished=60)
    life.spec["suspend"] = True
    life.at(90, trainer())
    assert (life.state, life.wanted) == (("Suspended", "Suspending"), [])
    assert (life.at(500).wake_at, life.state) == (None, ("Suspended", "Suspended"))
    life.spec["suspend"] = False
    assert (life.at(600).wake_at, life.wanted, life.status.restarts) == (700, ["t1.0"], 0)
    assert (life.at(700, trainer(0, 1)).wake_at, life.state) == (760, ("Failed", "DeadlineExceeded"))
    assert [life.at(now).expired for now in (759, 760)] == [False, True]


def test_a_job_that_finishes_as_it_is_suspended_has_succeeded():
    life = Life()
    life.spec["suspend"] = True
    life.at(5, trainer(**end("done", 4)))
    assert life.state == ("Succeeded", "Completed")


def test_a_dead_server_is_replaced_without_touching_the_trainer():
    life, dead = Life(**DECOUPLED, backoffLimit=0), server(1, **end("retry", 10, "Crashed"))
    life.at(10, trainer(), server(0), dead)
    assert (life.status.condition("ServersReady").reason, life.status.ready_replicas) == ("Crashed", 1)
    life.at(15, trainer(), server(0), dead)
    assert (life.wanted, life.status.restarts) == (["g0.0", "g0.1", "g1.1", "t0.0"], 0)


@pytest.mark.parametrize(("steps_between", "phase"), [(0, "Failed"), (1, "Running")])
def test_a_lone_server_that_keeps_dying_fails_the_job_only_if_no_step_is_made(steps_between, phase):
    life = Life(allocation="hf.d1+d1")
    for attempt in range(6):
        report = Report(step=attempt * steps_between, total_steps=9)
        life.at(1000 * attempt, trainer(report=report), server(0, attempt, **end("retry", 1000 * attempt)))
    assert life.status.phase == phase


@pytest.mark.parametrize(("others", "phase"), [([], "Failed"), ([server(0)], "Starting")])
def test_a_server_that_cannot_work_fails_the_job_unless_another_does(others, phase):
    life = Life(**DECOUPLED)
    life.at(9, trainer(), *others, server(1, **end("failed", 8)))
    assert life.status.phase == phase


def test_a_quota_on_servers_does_not_disturb_a_running_trainer():
    life = Life(**DECOUPLED)
    life.at(9, trainer(report=Report(total_steps=2)), server(0), obstacle=Obstacle(Cause("QuotaExceeded", "Full.")))
    assert (life.status.phase, life.status.condition("ServersReady").reason) == ("Running", "QuotaExceeded")


def test_servers_do_not_hold_a_quota_that_refuses_their_trainer():
    life, full = Life(**DECOUPLED), Obstacle(Cause("QuotaExceeded", "Full."))
    assert life.at(59, server(0), server(1), obstacle=full).wake_at == 60
    assert life.wanted == ["g0.0", "g0.1", "t0.0"]
    life.at(60, server(0), server(1), obstacle=full)
    assert (life.wanted, life.state) == (["t0.0"], ("Pending", "QuotaExceeded"))
    life.at(900, trainer(up=False))
    assert life.wanted == ["g0.0", "g0.1", "t0.0"]


@pytest.mark.parametrize("state", [{}, end("retry", 5, "StartupDeadlineExceeded")], ids=["waits", "gave up"])
def test_trainers_whose_peers_are_refused_leave_at_no_cost(state):
    life, full = Life(startupDeadlineSeconds=5, backoffLimit=0, **TWO_PODS), Obstacle(Cause("QuotaExceeded", "Full."))
    life.at(1, trainer(placed_at=1), obstacle=full)
    life.at(6, trainer(placed_at=1, **state), obstacle=full)
    assert (life.state, life.status.failures, life.wanted) == (("Restarting", "QuotaExceeded"), 0, [])


def test_a_spec_that_a_new_release_refuses_does_not_end_a_running_job():
    life, cause = Life(), Cause("InvalidSpec", "Too strict.")
    life.at(1, trainer())
    decision = refuse(None, life.status, [trainer()], 2, cause)
    assert (decision.status.phase, decision.workers) == ("Starting", {trainer().id})
    assert refuse(0, JobStatus(), [], 2, cause).expired
