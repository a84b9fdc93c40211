"""The training loop. Every rank runs it alike, for every algorithm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rljob_api.errors import ManifestError
from rljob_worker.checkpoints.manager import Checkpoints
from rljob_worker.engines.base import Engine
from rljob_worker.output.folder import OutputFolder
from rljob_worker.runtime.reporting import Preempted
from rljob_worker.training.context import Context
from rljob_worker.training.evaluation import Evaluation
from rljob_worker.training.feeds import Feed
from rljob_worker.training.hooks import Hook
from rljob_worker.training.journal import Journal, as_json
from rljob_worker.training.profiling import profiled
from rljob_worker.training.provenance.lineage import Lineage
from rljob_worker.training.trainer import Trainer


@dataclass
class Loop:
    context: Context
    feed: Feed
    trainer: Trainer
    evaluation: Evaluation
    journal: Journal
    before_step: Hook
    engines: dict[str, Engine]  # the trained ones
    checkpoints: Checkpoints
    lineage: Lineage
    output: OutputFolder
    export: Callable[[str], None]  # writes the actor to this folder of the output

    step: int = 0  # how many steps the weights have been trained for
    # That step's metrics and samples until they are logged. A stop in between saves them, and the resume goes on.
    unlogged: dict[str, Any] | None = None

    def run(self) -> None:
        self._restore()
        try:
            self._conclude_step()
            while self.step < self.context.total_steps:
                self.context.stop_if_asked()
                self._train_step(self.step + 1)
                self._conclude_step()
                if self.checkpoints.due(self.step):
                    self._checkpoint()
        except Preempted:
            self._checkpoint()
            self.checkpoints.wait()
            raise
        self.checkpoints.wait()
        if self.context.spec.algorithm.trains:
            self.export("model")

    def _train_step(self, step: int) -> None:
        stats = self.context.stats
        with profiled(self.context, self.output, step), stats.timed("train"):
            stats.set(self.before_step.metrics(step, step))
            batch, samples = self.feed.take(step)
            self.trainer.train(step, batch)
        self.step, self.unlogged = step, {"metrics": as_json(stats.collect()), "samples": samples}

    def _conclude_step(self) -> None:
        self.feed.publish(self.step)
        evaluate = self.unlogged is not None and self.evaluation.due(self.step)
        evaluated = self.evaluation.run(self.step) if evaluate else []
        metrics = as_json(self.context.stats.collect())
        if self.unlogged is not None and (self.step or evaluate):
            self.journal.write(self.step, self.unlogged["metrics"] | metrics, self.unlogged["samples"], evaluated)
            every = self.context.spec.checkpoint.export_every_steps
            if every and self.step and self.step % every == 0:
                self.export(f"exports/step-{self.step}")
        self.unlogged = None

    def _checkpoint(self) -> None:
        extra = {"feed": self.feed.state(), "trainer": self.trainer.state(), "unlogged": self.unlogged}
        with self.context.stats.timed("checkpoint"):
            self.checkpoints.save(self.step, self.engines, extra | {"lineage": self.lineage.state()})

    def _restore(self) -> None:
        self.step, extra = self.checkpoints.restore(self.engines)
        if self.step > self.context.scheduled_steps and self.context.spec.steps is None:
            problem = f"they end at step {self.context.scheduled_steps}, and the checkpoint is of step {self.step}"
            raise ManifestError(f"spec.epochs: {problem}. They count from the start of the first job, so raise them.")
        self.lineage.begin(self.step, extra.get("lineage"))
        self.unlogged = extra.get("unlogged", {"metrics": {}, "samples": []})
        if extra:
            self.feed.load_state(extra["feed"])
            self.trainer.load_state(extra["trainer"])
        self.output.start_after(self.step if self.unlogged is None else self.step - 1)
        self.context.reporter.step(self.step, self.context.total_steps, {})
