"""From the spec, the status, the workers and the time to what should be."""

from collections.abc import Sequence
from dataclasses import dataclass

from rljob_api.lifecycle.edits import follow_edit, note_refusal
from rljob_api.lifecycle.servers import run_servers
from rljob_api.lifecycle.trainers import close_attempt, judge_attempt, note_progress, open_attempt, run_attempt
from rljob_api.lifecycle.turn import Turn
from rljob_api.lifecycle.workers import Cause, Obstacle, Worker, WorkerId
from rljob_api.plan import Plan
from rljob_api.spec import RLJobSpec
from rljob_api.spec.pods import PodSettings
from rljob_api.status import JobStatus, Phase

# Reconciling and Stalled are what Flux and other users of kstatus read.
_CONDITIONS = {
    "Complete": (Phase.SUCCEEDED,),
    "Failed": (Phase.FAILED,),
    "Suspended": (Phase.SUSPENDED,),
    "Reconciling": (Phase.PENDING, Phase.STARTING, Phase.RESTARTING),
    "Stalled": (Phase.FAILED,),
}


@dataclass(frozen=True)
class Decision:
    """Store the status first. Then start the wanted workers that do not exist, and stop and remove the rest."""

    status: JobStatus
    workers: frozenset[WorkerId]  # includes ended ones that are kept for their logs
    frozen: frozenset[WorkerId]  # cannot use a grace period: stop them without one
    abandoned: frozenset[WorkerId]  # did not stop when told to: remove them by force
    wake_at: float | None  # decide again at this time, even if nothing has changed
    expired: bool  # ttlSecondsAfterFinished is over: delete the job


def decide(
    spec: RLJobSpec,
    plan: Plan,
    status: JobStatus,
    workers: Sequence[Worker],
    now: float,
    *,
    obstacle: Obstacle | None = None,
    refusal: Cause | None = None,
    retry_seconds: float = 5,
) -> Decision:
    """`retry_seconds` is the delay after a first failure. It doubles with each further one, up to 64 times.

    `refusal` is what is wrong with the last edit. `spec` then has the settings from before it.
    """
    turn = Turn(spec, status.clone(), workers, now, retry_seconds)
    if not turn.status.finished:
        note_progress(turn, plan)
    note_refusal(turn, refusal)
    follow_edit(turn, spec)
    if not turn.status.finished:
        judge_attempt(turn, plan)
    if turn.status.finished:
        return _conclude(turn)
    if turn.status.choice != status.choice:  # `plan` is not yet that of the choice
        turn.wake_at = now
        return _conclude(turn)
    if obstacle and obstacle.fatal:
        turn.enter(Phase.FAILED, obstacle.cause)
    elif spec.suspend:
        _suspend(turn)
    elif _past_deadline(turn):
        message = f"The job ran longer than activeDeadlineSeconds ({spec.active_deadline_seconds})."
        turn.enter(Phase.FAILED, Cause("DeadlineExceeded", message))
    else:
        _run(turn, plan, obstacle)
    return _conclude(turn)


def refuse(ttl: int | None, status: JobStatus, workers: Sequence[Worker], now: float, cause: Cause) -> Decision:
    """The decision for a job whose spec cannot be read."""
    turn = Turn(PodSettings.model_construct(ttl_seconds_after_finished=ttl), status.clone(), workers, now)
    if not status.finished:
        # A job under way was accepted by an earlier release. That is no reason to throw its work away.
        under_way = status.attempt_start_time is not None or status.attempt > 0
        turn.enter(status.phase if under_way else Phase.FAILED, cause)
        turn.wanted = {worker.id for worker in workers}
    return _conclude(turn)


def _suspend(turn: Turn) -> None:
    close_attempt(turn)
    turn.status.start_time = turn.status.retry_time = None
    turn.status.avoided_nodes = []
    stopping = sum(turn.may_be_running(worker) for worker in turn.workers)
    message = "Workers are checkpointing and stopping." if stopping else "Set spec.suspend to false to go on."
    turn.enter(Phase.SUSPENDED, Cause("Suspending" if stopping else "Suspended", message))


def _past_deadline(turn: Turn) -> bool:
    """As on a Job, the deadline counts from the start or the last resume."""
    if turn.status.start_time is None:
        turn.status.start_time = int(turn.now)
    limit = turn.spec.active_deadline_seconds
    return limit is not None and turn.reached(turn.status.start_time + limit)


def _run(turn: Turn, plan: Plan, obstacle: Obstacle | None) -> None:
    status = turn.status
    if status.attempt_start_time is None:
        open_attempt(turn, obstacle)
    # Servers start with the first attempt, and stay up through restarts.
    if (status.attempt_start_time is not None or status.phase is Phase.RESTARTING) and not plan.provisional:
        run_servers(turn, plan, obstacle)
    if status.attempt_start_time is not None and not status.finished:
        run_attempt(turn, plan, obstacle)


def _conclude(turn: Turn) -> Decision:
    status, ttl = turn.status, turn.spec.ttl_seconds_after_finished
    cause = Cause(status.reason, status.message)
    for kind, phases in _CONDITIONS.items():
        turn.set_condition(kind, status.phase in phases, cause if status.phase in phases else Cause(status.phase, ""))
    if status.finished or status.phase is Phase.SUSPENDED:
        turn.wanted, status.progress.activity = set(), ""
        if status.condition("ServersReady"):
            turn.set_condition("ServersReady", False, Cause(status.phase, ""))
    servers = {worker for worker in turn.wanted if worker.role == "generation"}
    status.replicas = len(servers)
    status.ready_replicas = sum(worker.ready for worker in turn.workers if worker.id in servers)
    wanted = turn.wanted | {worker.id for worker in turn.workers if _is_kept(status, worker)}
    abandoned = {worker.id for worker in turn.workers if turn.reached(worker.given_up_at)}
    expired = status.completion_time is not None and ttl is not None and turn.reached(status.completion_time + ttl)
    return Decision(status, frozenset(wanted), frozenset(turn.frozen), frozenset(abandoned), turn.wake_at, expired)


def _is_kept(status: JobStatus, worker: Worker) -> bool:
    """The last workers that failed, and those that finished the job, stay for their logs."""
    role, number, attempt = worker.id
    if worker.ended_at is None:
        return False
    if role == "trainer":
        failure = status.last_failure
        return (status.finished and attempt == status.attempt) or (failure is not None and attempt == failure.attempt)
    failure = status.servers[number].last_failure if number < len(status.servers) else None
    return status.phase is not Phase.SUCCEEDED and failure is not None and attempt == failure.attempt
