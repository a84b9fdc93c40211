"""The training loop. Every rank runs it alike, for every algorithm."""

from collections.abc import Callable
from dataclasses import dataclass

from rljob_api.errors import ManifestError
from rljob_worker.checkpoints.manager import Checkpoints
from rljob_worker.engines.base import Engine
from rljob_worker.output.folder import OutputFolder
from rljob_worker.runtime.reporting import Preempted
from rljob_worker.training.backlog import Backlog
from rljob_worker.training.context import Context
from rljob_worker.training.feeds import Feed
from rljob_worker.training.hooks import Hook
from rljob_worker.training.journal import as_json
from rljob_worker.training.profiling import profiled
from rljob_worker.training.provenance.lineage import Lineage
from rljob_worker.training.trainer import Trainer


@dataclass
class Loop:
    context: Context
    feed: Feed
    trainer: Trainer
    backlog: Backlog
    before_step: Hook
    engines: dict[str, Engine]  # the trained ones
    checkpoints: Checkpoints
    lineage: Lineage
    output: OutputFolder
    export: Callable[[str], None]  # writes the actor to this folder of the output

    step: int = 0  # how many steps the weights have been trained for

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
            self.backlog.give_up_evaluation_before(self.step)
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
        self.step = step
        self.backlog.add(step, as_json(stats.collect()), samples)

    def _conclude_step(self) -> None:
        new, every = self.backlog.has(self.step), self.context.spec.checkpoint.export_every_steps
        self.feed.publish(self.step)
        self.backlog.conclude(self.step)
        if new and every and self.step and self.step % every == 0:
            self.export(f"exports/step-{self.step}")

    def _checkpoint(self) -> None:
        extra = {"unlogged": self.backlog.state(self.step), "feed": self.feed.state(), "trainer": self.trainer.state()}
        with self.context.stats.timed("checkpoint"):
            self.checkpoints.save(self.step, self.engines, extra | {"lineage": self.lineage.state()})

    def _restore(self) -> None:
        self.step, extra = self.checkpoints.restore(self.engines)
        if self.step > self.context.scheduled_steps and self.context.spec.steps is None:
            problem = f"they end at step {self.context.scheduled_steps}, and the checkpoint is of step {self.step}"
            raise ManifestError(f"spec.epochs: {problem}. They count from the start of the first job, so raise them.")
        self.lineage.begin(self.step, extra.get("lineage"))
        if unlogged := extra.get("unlogged", {"metrics": {}, "samples": []}):
            self.backlog.add(self.step, unlogged["metrics"], unlogged["samples"])
        if extra:
            self.feed.load_state(extra["feed"])
            self.trainer.load_state(extra["trainer"])
        self.output.start_after(self.step - 1 if unlogged else self.step)
        self.context.reporter.step(self.step, self.context.total_steps, {})
