"""One step of training: runs an algorithm's updates on the engines, and watches for steps that change nothing."""

import copy
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

from rljob_api.allocation import Call
from rljob_api.errors import UserError
from rljob_worker.algorithms.base import Algorithm, Update
from rljob_worker.algorithms.create import blamed_on_its_author
from rljob_worker.algorithms.terms import mean_advantages
from rljob_worker.core.batch import Batch
from rljob_worker.core.stats import Stats
from rljob_worker.modeling.outputs import LOGPROBS_ONLY, Outputs, Wants
from rljob_worker.replicas.models import Models
from rljob_worker.training.context import Context
from rljob_worker.training.learning_rate import learning_rate
from rljob_worker.training.throughput import peak_operations

NON_FINITE_STEPS_BEFORE_FAILURE = 10


@dataclass(frozen=True)
class _TimedModels:
    """The models as an algorithm sees them."""

    stats: Stats
    models: Models

    def forward(self, call: Call, batch: Batch, wants: Wants = LOGPROBS_ONLY) -> Outputs:
        with self.stats.timed(call):
            return self.models.forward(call, batch, wants=wants)

    def data_parallel_shares(self, batch: Batch) -> list[list[int]]:
        return self.models.engine("actor_train").data_parallel_shares(batch)


@dataclass
class _Skips:
    steps: int = 0
    non_finite_streak: int = 0


class Trainer:
    def __init__(self, context: Context, algorithm: Algorithm, models: Models) -> None:
        self._context, self._algorithm, self._models = context, algorithm, models
        self._timed = _TimedModels(context.stats, models)
        self._skips = _Skips()

    def train(self, step: int, batch: Batch) -> dict[int, float]:
        """Returns the advantage of each episode that has one."""
        stats = self._context.stats
        # These stand when no update is made.
        stats.set({"loss": 0.0, "grad_norm": 0.0, "learning_rate": self._rate("actor", step)})
        stats.set({"tokens": int(batch.lengths.sum()), "updates": 0, "non_finite_updates": 0})
        updated: dict[str, bool] = {}
        with blamed_on_its_author(type(self._algorithm)):
            batch = self._prepared(step, batch)
            for update in self._updates(step, batch):
                updated[update.model] = self._apply(step, update) or updated.get(update.model, False)
        self._skips.steps += not any(updated.values())
        stats.set({"skipped_steps": self._skips.steps})
        if updated:
            self._watch_for_overflow(step, not all(updated.values()))
        return mean_advantages(batch)

    def held_out_losses(self, step: int, batch: Batch) -> list[tuple[float, int]]:
        """The actor's losses without an update, each with the number of pairs or tokens that it is the mean of."""
        losses, state = [], copy.deepcopy(self._algorithm.state())
        with blamed_on_its_author(type(self._algorithm)):
            for update in self._updates(step, self._prepared(step, batch)):
                if update.model == "actor":
                    part = update.batch
                    with self._context.stats.timed(update.call):
                        outputs, loss = self._models.evaluate(update.call, part, update.loss, update.wants)
                    self._algorithm.measure(update, outputs)
                    size = len(part.group_members()) if part.whole_groups else int(part.loss_lengths.sum())
                    losses.append((loss, size))
            self._algorithm.load_state(state)  # evaluating must not change what is trained
        return losses

    def state(self) -> dict[str, Any]:
        return {"skips": vars(self._skips).copy(), "algorithm": self._algorithm.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        self._skips = _Skips(state["skips"]["steps"], state["skips"]["non_finite_streak"])
        self._algorithm.load_state(state["algorithm"])

    def _prepared(self, step: int, batch: Batch) -> Batch:
        if not len(batch):
            return batch
        self._context.seed_generators(step, "prepare")
        with self._context.stats.timed("prepare"):
            batch = self._algorithm.prepare(batch, self._timed)
        if not isinstance(batch, Batch):
            raise UserError(f"spec.algorithm.name: its `prepare` must return the batch, but returned {batch!r:.80}.")
        return batch

    def _updates(self, step: int, batch: Batch) -> Iterator[Update]:
        self._context.seed_generators(step, "updates")
        yield from (update for update in (self._algorithm.updates(batch) if len(batch) else ()) if len(update.batch))

    def _apply(self, step: int, update: Update) -> bool:
        stats, rate = self._context.stats, self._rate(update.model, step)
        start = time.perf_counter()
        with stats.timed(update.call):
            result = self._models.train(update.call, update.batch, update.loss, rate, wants=update.wants)
        seconds = time.perf_counter() - start
        stats.total("updates" if result.updated else "non_finite_updates", 1)
        with nullcontext() if update.model == "actor" else stats.scope(update.model):
            stats.mean("loss", result.loss)
            stats.mean("grad_norm", result.grad_norm)
            stats.set({"learning_rate": rate})
            for name, value in result.metrics.items():
                stats.mean(name, value)
            if result.operations:
                ranks = self._context.ranks
                stats.mean("mfu", result.operations / (seconds * ranks.size * peak_operations(ranks.device)), seconds)
            self._algorithm.measure(update, result.outputs)
        return result.updated

    def _rate(self, model: Literal["actor", "critic"], step: int) -> float:
        return learning_rate(self._context.spec.models.resolved(model).optimizer, step, self._context.total_steps)

    def _watch_for_overflow(self, step: int, overflowed: bool) -> None:
        streak = self._skips.non_finite_streak = self._skips.non_finite_streak + 1 if overflowed else 0
        if streak >= min(NON_FINITE_STEPS_BEFORE_FAILURE, self._context.total_steps):
            raise UserError(
                f"the gradient was not finite in {streak} steps in a row, up to step {step}. Lower "
                "optimizer.learningRate, use bfloat16 or float32 in place of float16, or check the rewards' size.",
                "NonFiniteGradient",
            )
        if streak == 1:
            self._context.reporter.warn(f"The gradient of step {step} was not finite, so its update was skipped.")
