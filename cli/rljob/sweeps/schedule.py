"""Runs a sweep's jobs a few at a time, wherever they run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rljob.sweeps.grid import Sweep, sources_of
from rljob.terminal import headline, printable
from rljob_api.errors import UserError
from rljob_api.spec import RLJob
from rljob_api.status import JobStatus, Phase

_QUIET_SECONDS = 30  # between two lines on a run's steps


class Site(Protocol):
    """Starting a job that has run before goes on with it, so a sweep needs no record of its own."""

    pause_seconds: float

    def has_room(self, job: RLJob) -> bool: ...

    def start(self, job: RLJob) -> None: ...

    def poll(self, job: RLJob) -> tuple[JobStatus, bool]:
        """Its status, and whether it is over."""

    def interrupt(self, job: RLJob) -> bool:
        """Whether it is stopping now, and so worth waiting for."""


@dataclass
class Schedule:
    sweep: Sweep
    site: Site
    parallel: int
    errors: dict[str, UserError] = field(default_factory=dict)  # of runs that could not be started or followed
    _active: list[RLJob] = field(default_factory=list)
    _failed: dict[str, str] = field(default_factory=dict)  # each one's cause
    _told: dict[str, tuple[object, int, float]] = field(default_factory=dict)

    def run(self, interruptions: Callable[[], int]) -> None:
        """After one interruption nothing starts any more, and after two nothing is waited for."""
        waiting, stopping = [(job, set(sources_of(job))) for job in self.sweep.jobs], False
        while (waiting or self._active) and interruptions() < 2:
            if interruptions() and not stopping:
                waiting, stopping = [], True
                self._active = list(filter(self.site.interrupt, self._active))
                if self._active:
                    print("Stopping after a checkpoint. Press Ctrl-C again to stop at once.", flush=True)
            unfinished = {job.name for job in self._active} | {job.name for job, _ in waiting}
            ready = next((entry for entry in waiting if not entry[1] & unfinished), None)
            if ready and len(self._active) < self.parallel and self.site.has_room(ready[0]):
                waiting.remove(ready)
                self._step(ready[0], starts=True)
                continue
            for job in list(self._active):
                self._step(job, starts=False)
            time.sleep(self.site.pause_seconds if self._active else 0)

    def _step(self, job: RLJob, starts: bool) -> None:
        """One run's trouble does not end the others."""
        try:
            if starts:
                self._active.append(job)
                for name in self._failed.keys() & sources_of(job):
                    message = f"fromJob names the job {name}, which failed. {self._failed[name]}"
                    raise UserError(message, "DependencyFailed")
                self.site.start(job)
            status, over = self.site.poll(job)
        except UserError as error:
            self.errors[job.name], over = error, True
            status = JobStatus(phase=Phase.FAILED, reason=error.reason, message=str(error))
        if over:
            self._active.remove(job)
        if over and status.phase is Phase.FAILED:
            self._failed[job.name] = f"{status.reason}: {status.message}"
        self._tell(job.name, status)

    def _tell(self, name: str, status: JobStatus) -> None:
        progress, now = status.progress, time.monotonic()
        state, step, when = self._told.get(name, (None, 0, 0.0))
        if state == (status.phase, status.reason) and (step == progress.step or now < when + _QUIET_SECONDS):
            return
        self._told[name] = (status.phase, status.reason), progress.step, now
        details = [status.message.partition("\n")[0]]
        if status.phase in (Phase.RUNNING, Phase.SUCCEEDED):
            details = [f"step {progress.step}/{progress.total_steps}", headline(progress.metrics)] * bool(progress.step)
        line = "  ".join(filter(None, [time.strftime("%H:%M:%S"), name, status.phase, *details]))
        print(printable(line), flush=True)
