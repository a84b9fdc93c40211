"""Steps that are trained and not yet logged. A step's line waits for its evaluation, and later ones wait behind it."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from rljob_worker.training.best import Best
from rljob_worker.training.context import Context
from rljob_worker.training.evaluation import Evaluation
from rljob_worker.training.feeds import SampleLines
from rljob_worker.training.journal import Journal, Metrics, as_json


@dataclass
class _Step:
    number: int
    metrics: Metrics
    samples: SampleLines
    evaluating: bool = False


class Backlog:
    """Every method is a collective."""

    def __init__(self, context: Context, evaluation: Evaluation, journal: Journal, best: Best) -> None:
        self._context, self._evaluation, self._journal, self._best = context, evaluation, journal, best
        self._steps: deque[_Step] = deque()

    def add(self, step: int, metrics: Metrics, samples: SampleLines) -> None:
        self._steps.append(_Step(step, metrics, samples))

    def has(self, step: int) -> bool:
        return bool(self._steps) and self._steps[-1].number == step

    def conclude(self, step: int) -> None:
        """Its weights are published. Starts its evaluation, and logs all that is ready, or at the last step all."""
        published = as_json(self._context.stats.collect())
        if self.has(step):
            own = self._steps[-1]
            own.metrics |= published
            if self._evaluation.due(step):
                self.log_before(step)  # the servers have one version at a time
                self._evaluation.start()
                own.evaluating = True
        # Weights can be kept as the best only while training has not gone on from them.
        waits = step >= self._context.total_steps or self._context.spec.checkpoint.keep_best
        while self._steps and (waits or not self._steps[0].evaluating or self._evaluation.ready()):
            self._log_oldest()

    def log_before(self, step: int) -> None:
        while self._steps and self._steps[0].number < step:
            self._log_oldest()

    def give_up_evaluation_before(self, step: int) -> None:
        """On a stop. A resume has the weights of `step`, so it could not make an earlier one's."""
        for earlier in self._steps:
            if earlier.evaluating and earlier.number < step:
                self._context.reporter.warn(f"The job stopped before the evaluation of step {earlier.number} ended.")
                self._context.stats.collect()  # a part of it would pass for the whole
                earlier.evaluating = False

    def state(self, step: int) -> dict[str, Any] | None:
        """The metrics and samples of a checkpoint's own step, if a resume is to evaluate and log it."""
        self.log_before(step)
        return {"metrics": self._steps[0].metrics, "samples": self._steps[0].samples} if self._steps else None

    def _log_oldest(self) -> None:
        step, evaluated = self._steps[0], []
        if step.evaluating:
            evaluated = self._evaluation.finish(step.number)
            step.metrics |= as_json(self._context.stats.collect())
            self._best.note(step.number, step.metrics)
        if step.number or step.evaluating:
            self._journal.write(step.number, step.metrics, step.samples, evaluated)
        self._steps.popleft()
