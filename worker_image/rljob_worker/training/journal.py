"""Turns a finished step into its one line of metrics, and sends that wherever it is read."""

import json
import math
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.lines import raw_lines_from
from rljob_worker.training.context import Context
from rljob_worker.training.feeds import SampleLines
from rljob_worker.training.health import Health
from rljob_worker.training.hooks import Hook
from rljob_worker.training.trackers import Trackers

# JSON has no NaN or infinity, so such a value is None.
Metrics = dict[str, float | None]


def as_json(metrics: dict[str, float]) -> Metrics:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


@dataclass
class Journal:
    context: Context
    output: OutputFolder
    trackers: Trackers
    after_step: Hook
    data_counts: dict[str, int]
    health: Health
    earlier: Path | None  # metrics.jsonl, until the lines of earlier attempts have been shown to `health`

    def write(self, step: int, metrics: Metrics, samples: SampleLines, evaluated: SampleLines) -> None:
        line: Metrics = {"step": step, **metrics}
        if step == min(1, self.context.total_steps):
            line |= {f"data/{name}": count for name, count in self.data_counts.items()}
        if step:
            line |= _step_times(metrics)
            line |= as_json(self.after_step.metrics(step, step, dict(line))) | line
        if not self.context.spec.algorithm.trains:
            samples = evaluated
        elif evaluated:
            self.output.write_lines(f"evaluation/step-{step}.jsonl", evaluated)
        if self.context.ranks.is_first:
            self._watch(line)
        self.output.log_step(line, samples)
        numbers = {name: value for name, value in line.items() if value is not None and name != "step"}
        self.context.reporter.step(step, self.context.total_steps, numbers)
        self.trackers.log(step, numbers)

    def _watch(self, line: Metrics) -> None:
        earlier, self.earlier = raw_lines_from(self.earlier, 0) if self.earlier else (), None
        for each in chain(map(json.loads, earlier), [line]):
            for warning in self.health.warnings({name: value for name, value in each.items() if value is not None}):
                self.context.reporter.warn(warning)


def _step_times(metrics: Metrics) -> Metrics:
    seconds = (metrics["time/train"] or 0) + (metrics.get("time/publish") or 0)
    times: Metrics = {"step_seconds": seconds}
    if waited := metrics.get("time/rollouts"):
        times["time/waiting_share"] = waited / seconds
    return times
