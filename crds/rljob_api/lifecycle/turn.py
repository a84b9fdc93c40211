"""One turn of the life cycle: its inputs, the status being worked on, and the steps that every rule needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from rljob_api.lifecycle.workers import Cause, Worker, WorkerId
from rljob_api.plan import Plan
from rljob_api.protocol import Ending, Outcome, WorkerRole
from rljob_api.spec.pods import PodSettings
from rljob_api.status import Condition, Failure, JobStatus, Phase

MAX_MESSAGE_LENGTH = 4096
_MAX_DOUBLINGS = 6


@dataclass
class Turn:
    spec: PodSettings
    status: JobStatus  # a copy, which the rules change
    workers: Sequence[Worker]
    now: float
    retry_seconds: float = 0
    wanted: set[WorkerId] = field(default_factory=set)
    frozen: set[WorkerId] = field(default_factory=set)
    wake_at: float | None = None

    def reached(self, deadline: float | None) -> bool:
        """The only way that a rule reads the clock, so that every deadline still ahead schedules a wake-up."""
        if deadline is not None and deadline > self.now:
            self.wake_at = min(deadline, self.wake_at or deadline)
        return deadline is not None and deadline <= self.now

    def of_role(self, role: WorkerRole) -> list[Worker]:
        return sorted((worker for worker in self.workers if worker.id.role == role), key=lambda worker: worker.id)

    def current_trainers(self) -> dict[int, Worker]:
        trainers = self.of_role("trainer")
        return {worker.id.number: worker for worker in trainers if worker.id.attempt == self.status.attempt}

    def lacks_trainers(self, plan: Plan) -> bool:
        """Whether some of the attempt's trainers have yet to be made, so that it cannot have begun."""
        return self.status.phase is Phase.PENDING and len(self.current_trainers()) < plan.trainer_pods

    def may_be_running(self, worker: Worker) -> bool:
        return worker.ended_at is None and not self.reached(worker.given_up_at)

    def trouble(self, worker: Worker) -> Outcome | None:
        """How a worker that should be running has come to an end, if it has."""
        if worker.outcome:
            return worker.outcome
        if worker.ended_at is not None:
            message = "ended without saying why. It was killed, or crashed."
            return Outcome(ending=Ending.RETRY, reason="Killed", message=message, time=worker.ended_at)
        if worker.kill_at is not None:
            return Outcome(ending=Ending.PREEMPTED, reason="Preempted", message="was told to stop.", time=self.now)
        if worker.silent_since is not None and self.reached(worker.silent_since + self.spec.unresponsive_seconds):
            self.frozen.add(worker.id)
            message = f"has not answered for {self.spec.unresponsive_seconds} s. It is frozen, or its node is gone."
            return Outcome(ending=Ending.RETRY, reason="Unresponsive", message=message, time=worker.silent_since)
        return None

    def late_start(self, worker: Worker, since: float | None) -> Outcome | None:
        limit = self.spec.startup_deadline_seconds
        if worker.up or since is None or not self.reached(since + limit):
            return None
        message = f"did not start within startupDeadlineSeconds ({limit})."
        message += f" {worker.waiting.reason}: {worker.waiting.message}" if worker.waiting else ""
        return Outcome(ending=Ending.RETRY, reason="StartupDeadlineExceeded", message=message, time=since + limit)

    def retry_time(self, failures: int) -> int:
        return math.ceil(self.now + self.retry_seconds * 2 ** min(max(failures - 1, 0), _MAX_DOUBLINGS))

    def failure(self, cause: Cause, attempt: int, worker: Worker | None) -> Failure:
        step, message = self.status.progress.step, cause.message[:MAX_MESSAGE_LENGTH]
        node = worker.node or None if worker else None
        return Failure(reason=cause.reason, message=message, time=int(self.now), step=step, attempt=attempt, node=node)

    def enter(self, phase: Phase, cause: Cause) -> None:
        status = self.status
        status.phase, status.reason, status.message = phase, cause.reason, cause.message[:MAX_MESSAGE_LENGTH]
        if status.finished:
            status.completion_time, status.retry_time = int(self.now), None

    def set_condition(self, kind: str, holds: bool, cause: Cause) -> None:
        old = self.status.condition(kind)
        same = old is not None and (old.status == "True") == holds
        new = Condition(
            type=kind,
            status="True" if holds else "False",
            reason=cause.reason,
            message=cause.message[:MAX_MESSAGE_LENGTH],
            last_transition_time=old.last_transition_time if old and same else int(self.now),
            observed_generation=self.status.observed_generation,
        )
        conditions = self.status.conditions
        self.status.conditions = [new if each is old else each for each in conditions] if old else [*conditions, new]


def cause_of(worker: WorkerId, outcome: Outcome) -> Cause:
    """A worker may write anything, and a condition's reason must be one word."""
    usable = outcome.reason.isascii() and outcome.reason.isalnum() and len(outcome.reason) <= 64
    default = "Preempted" if outcome.ending is Ending.PREEMPTED else "WorkerFailed"
    who = "" if outcome.message.startswith(str(worker)) else f"{worker}: "
    return Cause(outcome.reason if usable else default, who + (outcome.message or "stopped."))


def most_telling(causes: Sequence[Cause]) -> Cause | None:
    """The first, but a pod that is merely being created does not hide one that is stuck."""
    return min(causes, key=lambda cause: cause.reason == "ContainerCreating", default=None)
