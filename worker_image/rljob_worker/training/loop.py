"""The training loop. Every rank runs it alike, for every algorithm."""

from dataclasses import dataclass
from typing import Any

from rljob_worker.checkpoints.manager import Checkpoints
from rljob_worker.engines.base import Engine
from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.record import EXPORTS, Result
from rljob_worker.runtime.reporting import Preempted
from rljob_worker.training.backlog import Backlog
from rljob_worker.training.best import Best
from rljob_worker.training.context import Context
from rljob_worker.training.feeds import Feed
from rljob_worker.training.hooks import Hook
from rljob_worker.training.journal import as_json
from rljob_worker.training.length import fit_length, tell_of_extension
from rljob_worker.training.profiling import profiled
from rljob_worker.training.provenance.lineage import Lineage
from rljob_worker.training.shipping import Shipping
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
    best: Best
    shipping: Shipping | None  # of a job that trains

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
        if self.shipping:
            self._finish(self.shipping)

    def _train_step(self, step: int) -> None:
        stats = self.context.stats
        with profiled(self.context, self.output, step), stats.timed("train"):
            stats.set(self.before_step.metrics(step, step))
            advantages = self.trainer.train(step, self.feed.take(step))
            samples = self.feed.lines(step, advantages)
        self.step = step
        self.backlog.add(step, as_json(stats.collect()), samples)

    def _conclude_step(self) -> None:
        new, every = self.backlog.has(self.step), self.context.spec.checkpoint.export_every_steps
        self.feed.publish(self.step)
        self.backlog.conclude(self.step)
        if new and self.best.step == self.step:
            self._checkpoint()
        if new and self.shipping and every and self.step and self.step % every == 0:
            self.shipping.export(f"{EXPORTS}/step-{self.step}", self.step)

    def _checkpoint(self) -> None:
        extra = self._state()
        with self.context.stats.timed("checkpoint"):
            self.checkpoints.save(self.step, self.engines, extra, self.best.step)

    def _state(self) -> dict[str, Any]:
        return {
            "unlogged": self.backlog.state(self.step),
            "feed": self.feed.state(),
            "trainer": self.trainer.state(),
            "lineage": self.lineage.state(),
            "best": self.best.state(),
            "scheduledSteps": self.context.scheduled_steps,
            "origin": self.shipping and self.shipping.origin.model_dump(mode="json"),
        }

    def _restore(self) -> None:
        self.step, extra = self.checkpoints.restore(self.engines, self.shipping.load if self.shipping else None)
        if self.step and not extra:  # a result of release 0.1.0
            feed = {"rollouts": {"batches_taken": self.step}, "replay": []}
            extra = {"unlogged": None, "feed": feed, "trainer": self.trainer.state()}
        edited = self.lineage.begin(self.step, extra.get("lineage"))
        fit_length(self.context, self.output, self.step, extra.get("scheduledSteps"))
        self.best.resume(self.step, extra.get("best"), edited, self.checkpoints.steps())
        tell_of_extension(self.context, self.output, self.step, self.checkpoints.holds(self.step), self.engines)
        if unlogged := extra.get("unlogged", {"metrics": {}, "samples": []}) or self._unevaluated_last_step():
            self.backlog.add(self.step, unlogged["metrics"], unlogged["samples"])
        if extra:
            self.feed.load_state(extra["feed"])
            self.trainer.load_state(extra["trainer"])
        self.output.start_after(self.step - 1 if unlogged else self.step)
        self.context.reporter.step(self.step, self.context.total_steps, {})

    def _unevaluated_last_step(self) -> dict[str, Any] | None:
        """An edit has made a step the last one that was logged without an evaluation. It is logged again, with one."""
        if self.step < self.context.total_steps or not self.context.spec.data.eval:
            return None
        logged = self.output.logged_before(self.step)
        return None if not logged or any(name.startswith("eval/") for name in logged["metrics"]) else logged

    def _finish(self, shipping: Shipping) -> None:
        spec, reporter, best = self.context.spec, self.context.reporter, self.best.step or self.step
        if best != self.step or self.context.ranks.any(reporter.stop_requested):
            self._checkpoint()
        self.checkpoints.wait()
        if best != self.step and not self.checkpoints.go_back_to(best, self.engines):
            reporter.warn(f"The checkpoint of the best step, {best}, is lost, so the model is that of the last.")
            best = self.step
        result = Result(step=self.step, model_step=best)
        shipping.export_result(result)
        if spec.models.actor.lora or len(self.engines) > 1 or spec.export.dtype != "float32":
            self._checkpoint_what_the_model_lacks()
        shipping.record(result, self.checkpoints.state_of(self._state()))
        told = self.best.describe() if best == self.best.step else "", shipping.push(best)
        reporter.result(" ".join(filter(None, told)))

    def _checkpoint_what_the_model_lacks(self) -> None:
        """Adapters, a critic or float32 weights. Only an extension needs them, so the job succeeds without."""
        try:
            self._checkpoint()
            self.checkpoints.wait()
        except OSError as error:
            self.context.reporter.warn(f"The last step has no checkpoint, from which to extend the job: {error}")
