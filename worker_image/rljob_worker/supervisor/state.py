"""What the supervisor knows of its ranks, and when it is time to end them. It does no I/O and reads no clock."""

from dataclasses import dataclass, field
from typing import Any

from rljob_api.protocol import Assignment, Checkup, Ending, Load, Outcome, Report
from rljob_api.spec.pods import PodSettings
from rljob_api.status import Edit
from rljob_worker.runtime.logs import Redactor
from rljob_worker.supervisor.outcomes import outcome

STALLED = "Stalled"

_MAX_WARNINGS = 16
_MAX_TEXT_LENGTH = 500
_MAX_METRICS = 256
# Of the grace period, this much is kept back to leave an Outcome in.
_LAST_WORDS_SECONDS = 2.0


@dataclass
class WorkerState:
    assignment: Assignment
    spec: PodSettings
    ranks: int
    redact: Redactor
    report: Report
    started_at: float
    last_progress: float = 0.0
    pids: list[int] = field(default_factory=list)  # of the ranks that have met the others
    began: bool = False
    backlog: int | None = None
    stop_requested_at: float | None = None
    stopped: Outcome | None = None
    endings: dict[int | None, Outcome] = field(default_factory=dict)

    def hear(self, rank: int | None, message: dict[str, Any], now: float) -> None:
        """`rank` counts within the pod. None is the launcher."""
        kind = message.pop("kind")
        if kind in ("progress", "started"):
            self.last_progress = now
        match kind:
            case "progress" if not rank:
                if "metrics" in message:
                    message["metrics"] = dict(list(message["metrics"].items())[:_MAX_METRICS])
                if "activity" in message:
                    message["activity"] = self._shown(message["activity"])
                self._update(**message)
            case "waiting" if not rank and message["waiting"] != self.report.waiting_for_servers:
                self.last_progress = now
                self._update(waiting_for_servers=message["waiting"])
            case "load":
                self._update(load=Load.model_validate(message["load"]))
            case "checkup":
                self._update(checkup=Checkup.model_validate(message["checkup"]))
            case "edits":
                self._update(edits=list(map(Edit.model_validate, message["edits"])))
            case "result":
                self._update(result=self._shown(message["text"]))
            case "backlog":
                self.backlog = message["samples"]
            case "warning":
                self.warn(message["text"])
            case "started":
                self.pids.append(message["pid"])
            case "began":
                self.began = True
            case "ended":
                self.endings.setdefault(rank, Outcome.model_validate(message["outcome"]))

    def warn(self, text: str) -> None:
        warnings = list(dict.fromkeys([*self.report.warnings, self._shown(text)]))
        if len(warnings) > _MAX_WARNINGS:
            del warnings[_MAX_WARNINGS // 2]  # the first ones describe the job, and the last ones its present
        self._update(warnings=warnings)

    def request_stop(self, now: float) -> None:
        if self.stop_requested_at is None:
            self.stop_requested_at = now
            self.stopped = outcome(Ending.PREEMPTED, "Preempted", "Stopped on request.")

    def verdict(self, now: float) -> Outcome | None:
        """How the worker ends, or None while it goes on."""
        endings = sorted(self.endings.values(), key=lambda ending: ending.time)
        unfinished = [ending for ending in endings if ending.ending != Ending.DONE]
        if len(endings) == self.ranks or any(ending.ending != Ending.PREEMPTED for ending in unfinished):
            first = (unfinished or endings)[0]
            if self.stopped and first.ending in (Ending.RETRY, Ending.PREEMPTED) and self.stopped.time <= first.time:
                return self.stopped
            return first
        if self.stop_requested_at is not None:
            worth_waiting = self.began if self.assignment.role == "trainer" else bool(self.pids)
            deadline = self.stop_requested_at + self.assignment.grace_seconds - _LAST_WORDS_SECONDS
            return None if worth_waiting and now < deadline else self.stopped
        return self._overdue(now)

    def _overdue(self, now: float) -> Outcome | None:
        # A hang anywhere soon stops rank 0, whereas other pods have every right to sit waiting for it.
        if (self.assignment.role, self.assignment.index) != ("trainer", 0):
            return None
        if not self.pids and now - self.started_at > (limit := self.spec.startup_deadline_seconds):
            message = f"Still {self.report.activity} after startupDeadlineSeconds ({limit})."
            return outcome(Ending.RETRY, "StartupDeadlineExceeded", message)
        if self.seconds_without_progress(now) > self.spec.stall_seconds:
            message = (
                f"No progress for {self.spec.stall_seconds} s while {self.report.activity or 'starting'}, after step "
                f"{self.report.step}. The log shows where each rank was. If it was only slow, raise spec.stallSeconds."
            )
            return outcome(Ending.RETRY, STALLED, message)
        return None

    def seconds_without_progress(self, now: float) -> float:
        """Waiting for other pods is the start-up deadline's concern, and servers may be scaled to none on purpose."""
        return now - self.last_progress if self.pids and not self.report.waiting_for_servers else 0.0

    def _shown(self, text: str) -> str:
        return self.redact(text)[:_MAX_TEXT_LENGTH].encode(errors="backslashreplace").decode()

    def _update(self, **fields: Any) -> None:
        self.report = self.report.model_copy(update=fields)
