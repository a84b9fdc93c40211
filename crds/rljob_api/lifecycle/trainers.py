"""The trainer's attempts. Its pods start together, and when one ends they all start again."""

import math

from rljob_api.lifecycle.nodes import judge_node, leave_slow_nodes, with_barred_nodes
from rljob_api.lifecycle.sizing import pin_choice, raise_requests, shrink_micro_batch
from rljob_api.lifecycle.turn import MAX_MESSAGE_LENGTH, Turn, cause_of, most_telling
from rljob_api.lifecycle.workers import Cause, Obstacle, Worker, WorkerId
from rljob_api.plan import Plan
from rljob_api.protocol import MAX_EDITS, Ending, Outcome, Report
from rljob_api.status import JobStatus, Phase, Progress

# When one trainer fails its peers follow. This long is given to them, to learn which of them was first.
SETTLE_SECONDS = 10
_MAX_METRICS = 64
_SHOWN_METRICS = ("reward", "eval/reward", "loss", "step_seconds")  # kept however many others there are
_MAX_WARNINGS = 16
_REMOVED = Outcome(ending=Ending.PREEMPTED, reason="Deleted", message="was removed.")


def note_progress(turn: Turn, plan: Plan) -> None:
    status = turn.status
    # Between attempts, the one that is stopping still tells of its last checkpoint.
    report = _report(turn, status.attempt - (status.attempt_start_time is None))
    if report is None:
        status.warnings = status.warnings or list(plan.warnings)
        return
    warnings = dict.fromkeys((*plan.warnings, *report.warnings[-_MAX_WARNINGS:]))
    status.warnings = [warning[: MAX_MESSAGE_LENGTH // 4] for warning in warnings]
    if report.total_steps is not None:
        finite = [(name, value) for name, value in report.metrics.items() if math.isfinite(value) and len(name) <= 128]
        finite.sort(key=lambda metric: metric[0] not in _SHOWN_METRICS)
        # After a restart the step is the checkpoint's, and the metrics of an abandoned step are not that step's.
        known = status.progress.metrics if report.step == status.progress.step else {}
        status.progress = Progress(
            step=report.step,
            total_steps=report.total_steps,
            metrics={name: float(f"{value:.6g}") for name, value in finite[:_MAX_METRICS]} or known,
            checkpoint_step=report.checkpoint_step,
        )
    if report.edits is not None:
        status.edits = [edit.model_copy(update={"field": edit.field[:128]}) for edit in report.edits[-MAX_EDITS:]]
    status.progress.activity = report.activity[:256]
    status.network = report.checkup.network[:256] if report.checkup else status.network
    if turn.spec.forgive_failures_after_checkpoint and (status.progress.checkpoint_step or 0) > _failed_beyond(status):
        status.failures = 0


def _failed_beyond(status: JobStatus) -> int:
    """Only a checkpoint past this step is new. One that was damaged and is written again is not."""
    failure = status.last_failure
    if failure is None:
        return 0
    return failure.step if failure.checkpoint_step is None else failure.checkpoint_step


def judge_attempt(turn: Turn, plan: Plan) -> None:
    """Ends the attempt, and perhaps the job, if one of its trainers has ended."""
    if turn.status.attempt_start_time is None:
        return
    trainers = turn.current_trainers()
    troubles = _troubles(turn, plan, trainers)
    succeeded = 0 in trainers and trainers[0].done
    if not troubles and not succeeded:
        if cause := leave_slow_nodes(turn, trainers, _report(turn, turn.status.attempt)):
            _restart_or_fail(turn, Ending.PREEMPTED, cause, None)
        return
    ends = [
        worker.ended_at for number, worker in trainers.items() if worker.ended_at is not None and number in troubles
    ]
    first_end = trainers[0].ended_at if succeeded else min(ends, default=None)
    others_run = any(worker.up and worker.ended_at is None for worker in trainers.values())
    if others_run and first_end is not None and not turn.reached(first_end + SETTLE_SECONDS):
        return
    if succeeded and pin_choice(turn, plan, trainers[0]):
        close_attempt(turn)
        return
    if succeeded:
        report = _report(turn, turn.status.attempt)
        what = "The rehearsal, on tiny random models, finished" if report and report.rehearsal else "Finished"
        note = f" {report.result[: MAX_MESSAGE_LENGTH // 4]}" if report and report.result else ""
        turn.enter(Phase.SUCCEEDED, Cause("Completed", f"{what} at step {turn.status.progress.step}.{note}"))
        return
    number = min(troubles, key=lambda number: (troubles[number].ending is not Ending.FAILED, troubles[number].time))
    outcome = troubles[number]
    # Those that were let in give their devices back. The status says what keeps the others out.
    if outcome.reason == "StartupDeadlineExceeded" and turn.lacks_trainers(plan):
        _restart_or_fail(turn, Ending.PREEMPTED, Cause(turn.status.reason, turn.status.message), None)
        return
    # With other sizes the next attempt is not the same one again, so it counts as little as a preemption.
    mended = outcome.ending is Ending.RETRY and any(
        shrink_micro_batch(turn, each) or raise_requests(turn, each) for each in troubles.values()
    )
    judge_node(turn, trainers.get(number), outcome, turn.status.last_failure)
    cause = cause_of(WorkerId("trainer", number, turn.status.attempt), outcome)
    _restart_or_fail(turn, Ending.PREEMPTED if mended else outcome.ending, cause, trainers.get(number))


def close_attempt(turn: Turn) -> None:
    if turn.status.attempt_start_time is not None:
        turn.status.attempt += 1
        turn.status.attempt_start_time = None


def open_attempt(turn: Turn, obstacle: Obstacle | None) -> None:
    """Starts the next attempt, once the last has stopped and the delay is over."""
    status = turn.status
    stopping = sum(turn.may_be_running(worker) for worker in turn.of_role("trainer"))
    if stopping or (status.retry_time is not None and not turn.reached(status.retry_time)):
        if status.phase is not Phase.RESTARTING:
            turn.enter(Phase.PENDING, Cause("Stopping", "Waiting for the last attempt's trainers to stop."))
    elif obstacle:
        turn.enter(Phase.PENDING, obstacle.cause)
    else:
        status.attempt_start_time, status.retry_time, status.phase = int(turn.now), None, Phase.PENDING
        status.progress.activity = ""


def run_attempt(turn: Turn, plan: Plan, obstacle: Obstacle | None) -> None:
    status, trainers = turn.status, turn.current_trainers()
    # Only a pending attempt may still gain a trainer: later, its peers would have met another under its name.
    numbers = range(plan.trainer_pods) if status.phase is Phase.PENDING else trainers
    turn.wanted |= {WorkerId("trainer", number, status.attempt) for number in numbers}
    report = _report(turn, status.attempt)
    waiting = most_telling([worker.waiting for worker in trainers.values() if worker.waiting])
    hindrance = obstacle.cause if obstacle else waiting and with_barred_nodes(turn, waiting)
    launched = len(trainers) == plan.trainer_pods and any(worker.up for worker in trainers.values())
    if status.phase is Phase.PENDING and not launched:
        default = Cause("Scheduling", "Waiting for the trainer to be scheduled and started.")
        turn.enter(Phase.PENDING, hindrance or default)
    elif report and report.waiting_for_servers:
        phase = Phase.RUNNING if report.total_steps is not None or status.phase is Phase.RUNNING else Phase.STARTING
        why = _why_no_server(turn, obstacle)
        turn.enter(phase, Cause("WaitingForServers", f"The trainer is waiting for a generation server. {why}".strip()))
    elif report and report.total_steps is not None:
        turn.enter(Phase.RUNNING, Cause("Training", "The trainer is running."))
    elif status.phase is not Phase.RUNNING:
        turn.enter(Phase.STARTING, hindrance or Cause("Loading", "The trainer is loading its models and data."))


def _why_no_server(turn: Turn, obstacle: Obstacle | None) -> str:
    servers = turn.status.condition("ServersReady")
    if servers and servers.status == "False":
        return servers.message
    return obstacle.cause.message if obstacle else "They are ready, but it has not reached one yet."


def _report(turn: Turn, attempt: int) -> Report | None:
    leader = next((worker for worker in turn.workers if worker.id == ("trainer", 0, attempt)), None)
    if leader is None:
        return None
    return (leader.outcome.report if leader.outcome else None) or leader.report


def _troubles(turn: Turn, plan: Plan, trainers: dict[int, Worker]) -> dict[int, Outcome]:
    # Time in a queue does not count: the start-up deadline runs from when the first trainer got a machine.
    first_placed = min((worker.placed_at for worker in trainers.values() if worker.placed_at is not None), default=None)
    troubles = {}
    for number in range(plan.trainer_pods):
        worker = trainers.get(number) or Worker(WorkerId("trainer", number, turn.status.attempt))
        if number not in trainers and turn.status.phase is not Phase.PENDING:
            troubles[number] = _REMOVED
        elif not worker.done and (outcome := turn.trouble(worker) or turn.late_start(worker, first_placed)):
            troubles[number] = outcome
    return troubles


def _restart_or_fail(turn: Turn, ending: Ending, cause: Cause, first: Worker | None) -> None:
    status, limit = turn.status, turn.spec.backoff_limit
    if ending is not Ending.PREEMPTED:
        status.failures += 1
        furthest = max(status.progress.checkpoint_step or 0, _failed_beyond(status))
        status.last_failure = turn.failure(cause, status.attempt, first)
        status.last_failure.checkpoint_step = furthest
    if ending is Ending.FAILED:
        turn.enter(Phase.FAILED, cause)
    elif ending is Ending.RETRY and status.failures > limit:
        turn.enter(Phase.FAILED, Cause("BackoffLimitExceeded", _past_the_limit(turn, cause)))
    else:
        close_attempt(turn)
        status.restarts += 1
        status.retry_time = turn.retry_time(status.failures if ending is Ending.RETRY else 0)
        turn.enter(Phase.RESTARTING, cause)


def _past_the_limit(turn: Turn, cause: Cause) -> str:
    limit, forgives = turn.spec.backoff_limit, turn.spec.forgive_failures_after_checkpoint
    count = f"Failure {turn.status.failures}{' with no new checkpoint in between' if forgives and limit else ''}"
    message = f"{count}, with a backoffLimit of {limit}. {cause.reason}: {cause.message}"
    if forgives or not limit:
        return message
    advice = " With forgiveFailuresAfterCheckpoint: true, failures that a new checkpoint has followed do not count."
    return message[: MAX_MESSAGE_LENGTH - len(advice)] + advice
