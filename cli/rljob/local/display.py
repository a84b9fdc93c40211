"""A run's progress: a bar on a terminal, and a line for each step anywhere else."""

import json
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar
from rich.table import Column

from rljob.local.runner import LocalRun
from rljob.terminal import headline, printable
from rljob_api.status import JobStatus, Phase
from rljob_worker.output.lines import METRICS, read_steps


def short_path(path: str | Path) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


class Display:
    def __init__(self, run: LocalRun, plain: bool = False) -> None:
        self._run = run
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._plain = plain or not self._console.is_interactive
        self._bar = ProgressBar(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=self._console,
            auto_refresh=False,  # no thread, since workers are forked from this process
            disable=self._plain,
            expand=True,
        )
        self._task = self._bar.add_task("starting", total=None, detail="")
        self._said: set[str] = set()
        self._shown_step = run.start.checkpoint_step or (run.spec.resume_from and run.spec.resume_from.step) or -1
        self._restarts = 0
        self._first_seen: tuple[int, float] | None = None
        self._seconds_a_step, self._timed_step = 0.0, -1

    def __enter__(self) -> Self:
        if not self._plain:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._plain:
            self._bar.stop()

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._console.print(printable(text))

    def update(self) -> None:
        status = self._run.status
        if status.choice:
            self.say(f"allocation: {status.choice}")
        for warning in status.warnings:
            self.say(f"warning: {warning}")
        if status.restarts > self._restarts:
            self._restarts, self._first_seen = status.restarts, None
            self.say(f"restart {status.restarts}: {status.message}")
        if status.autoscale and status.autoscale.message:
            self.say(status.autoscale.message)
        for slot in status.servers:
            if slot.last_failure and not status.finished:
                self.say(f"warning: {slot.last_failure.message}")
        if self._plain:
            self._print_lines(status)
        else:
            self._draw_bar(status)

    def _print_lines(self, status: JobStatus) -> None:
        progress = status.progress
        if progress.total_steps is None:
            # Once for each activity, and not for each new count of lines in it.
            if activity := progress.activity.partition(",")[0]:
                self.say(activity)
            return
        self._shown_step = min(self._shown_step, progress.step)
        for step, line in read_steps(self._run.live_folder / METRICS, self._shown_step + 1, progress.step):
            metrics, self._shown_step = json.loads(line), step
            took = f"  ({metrics['step_seconds']:.1f} s)" if metrics.get("step_seconds") else ""
            self._console.print(f"step {step}/{progress.total_steps}  {headline(metrics)}{took}")

    def _draw_bar(self, status: JobStatus) -> None:
        progress = status.progress
        activity = progress.activity if status.phase in (Phase.STARTING, Phase.RUNNING) else status.phase.lower()
        if progress.total_steps is not None:
            description = f"step {progress.step}/{progress.total_steps}"
            self._bar.update(self._task, description=description, total=progress.total_steps, completed=progress.step)
        details = [headline(progress.metrics), self._time_left(status), printable(activity)]
        self._bar.update(self._task, detail="  ".join(filter(None, details)), refresh=True)

    def _time_left(self, status: JobStatus) -> str:
        progress, now = status.progress, time.monotonic()
        if status.phase is not Phase.RUNNING or progress.total_steps is None:
            return ""
        first_step, first_time = self._first_seen = self._first_seen or (progress.step, now)
        if progress.step > first_step and progress.step != self._timed_step:
            self._seconds_a_step, self._timed_step = (now - first_time) / (progress.step - first_step), progress.step
        left = round(self._seconds_a_step * (progress.total_steps - progress.step))
        return f"{timedelta(seconds=left)} left" if left else ""
