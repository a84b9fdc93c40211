"""Where a step's batch comes from: the data itself, or scored samples of the actor."""

from concurrent.futures import Future
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np
import torch

from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Group
from rljob_worker.data.dataset import Dataset
from rljob_worker.data.schedule import Schedule
from rljob_worker.rollouts.base import Rollouts
from rljob_worker.training.context import Context
from rljob_worker.training.dealer import Dealer, Dealt
from rljob_worker.training.replay import Replay
from rljob_worker.training.scoring import Scoring

SampleLines = list[dict[str, Any]]


class Feed(Protocol):
    def take(self, step: int) -> tuple[Batch, SampleLines]:
        """The step's batch, and on the first rank its lines of samples.jsonl."""

    def publish(self, step: int) -> None:
        """The actor has been trained for `step` steps."""

    def state(self) -> dict[str, Any]: ...

    def load_state(self, state: dict[str, Any]) -> None: ...


def _rehearsed(batch: Batch) -> Batch:
    """A random model earns no reward and never stops, so a rehearsal would skip the updates that it is meant to try."""
    rewards = batch.per_sequence["reward"] + batch.per_sequence["episode"] % 2
    return batch.with_per_sequence(reward=rewards, truncated=torch.zeros(len(batch), dtype=torch.bool))


class DataFeed:
    """The step alone decides the rows, so it has no state."""

    def __init__(self, context: Context, dataset: Dataset, schedule: Schedule, dealer: Dealer) -> None:
        self._context, self._dataset, self._schedule, self._dealer = context, dataset, schedule, dealer
        self._next: Future[Batch] | None = None

    def take(self, step: int) -> tuple[Batch, SampleLines]:
        with self._context.stats.timed("data"):
            epoch, row_ids = self._schedule.rows(step - 1)
            self._context.stats.set({"epoch": epoch, "rows": len(row_ids)})
            batch = self._next.result() if self._next else self._dealer.rows(self._dataset, row_ids)
        if step < self._context.total_steps:
            self._next = self._dealer.ahead(lambda dealer: dealer.rows(self._dataset, self._schedule.rows(step)[1]))
        return batch, []

    def publish(self, step: int) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        pass


class SampleFeed:
    """Only the first rank has groups. It chooses among them, and deals their tokens out."""

    def __init__(
        self, context: Context, rollouts: Rollouts, scoring: Scoring, replay: Replay | None, dealer: Dealer
    ) -> None:
        self._context, self._rollouts, self._scoring, self._dealer = context, rollouts, scoring, dealer
        self._replay = replay if context.ranks.is_first else None
        algorithm = context.spec.algorithm
        # With replay or resampling, a step trains on other groups than the next batch's.
        self._deals_ahead = algorithm.max_staleness > 0 and not (replay is not None or algorithm.resample_rounds)
        self._next: Future[Dealt] | None = None
        # A stop in the middle of a step's sampling must not lose the rows that it has drawn.
        self._before_step: dict[str, Any] | None = None

    def take(self, step: int) -> tuple[Batch, SampleLines]:
        spec = self._context.spec
        self._context.reporter.progress("generating")
        self._before_step = self._rollouts.state()
        sampled = groups = self._draw(step)
        if spec.algorithm.resample_rounds and not spec.rehearsal:
            sampled, groups = self._resample(step, sampled)
        self._before_step = None
        if self._context.ranks.is_first:
            self._record(step, sampled)
        if self._replay is not None:
            self._context.stats.set({"replay/kept_groups": len(self._replay)})
            groups = self._replay.choose(step, groups)
            self._context.stats.set({"replay/chosen_groups": len(groups)})
        groups = self._scoring.scored(groups)
        rewards = [reward for group in groups for reward in self._scoring.rewards(group)]
        lines = chain.from_iterable(self._scoring.lines(step, group) for group in sampled)
        with self._context.stats.timed("data"):
            batch = self._dealer.samples(groups, rewards, step, self._next.result() if self._next else None)
        if self._deals_ahead and step < self._context.total_steps:
            upcoming = self._rollouts.upcoming()
            self._next = self._dealer.ahead(
                lambda dealer: dealer.tokens([each.result() for each in upcoming], step + 1)
            )
        return _rehearsed(batch) if spec.rehearsal else batch, list(islice(lines, spec.logging.samples_per_step))

    def publish(self, step: int) -> None:
        self._context.reporter.progress("publishing weights")
        with self._context.stats.timed("publish"):
            self._rollouts.publish(step)

    def state(self) -> dict[str, Any]:
        replay = [] if self._replay is None else self._replay.state()
        return {"rollouts": self._before_step or self._rollouts.state(), "replay": replay}

    def load_state(self, state: dict[str, Any]) -> None:
        self._rollouts.load_state(state["rollouts"])
        if self._replay is not None:
            self._replay.load_state(state["replay"])

    def _draw(self, step: int) -> list[Group]:
        with self._context.stats.timed("rollouts"):
            groups = self._rollouts.take(step)
        return self._scoring.add_model_rewards(groups)

    def _resample(self, step: int, sampled: list[Group]) -> tuple[list[Group], list[Group]]:
        """All the groups that were drawn, and up to one batch of those whose rewards differ."""
        wanted, varied = len(sampled), list(filter(self._varies, sampled))
        for _ in range(self._context.spec.algorithm.resample_rounds):
            if self._context.ranks.broadcast(len(varied) < wanted):
                further = self._draw(step)
                sampled, varied = sampled + further, varied + list(filter(self._varies, further))
        self._context.stats.set({"resampled_rows": len(sampled) - wanted})
        return sampled, varied[:wanted]

    def _varies(self, group: Group) -> bool:
        return len(set(self._scoring.rewards(group))) > 1

    def _record(self, step: int, groups: list[Group]) -> None:
        stats, samples = self._context.stats, [sample for group in groups for sample in group.samples]
        traces = [trace for sample in samples for trace in sample.traces]
        tokens = sum(sample.length for sample in samples)
        self._scoring.record(groups)
        if not self._scoring.scored(groups) and not all(sample.broken for sample in samples):
            self._context.reporter.warn(
                "A step had nothing to learn from: every reward gave None for every completion. "
                "Check the rewards with `rljob score`."
            )
        stats.maximum("staleness", [step - 1 - int(trace.versions.min()) for trace in traces])
        versions = sum(int(trace.versions.sum(dtype=np.int64)) for trace in traces)
        logprobs = sum(float(trace.logprobs.sum(dtype=np.float64)) for trace in traces)
        if tokens:  # every episode may have broken before its first
            stats.mean("staleness_mean", ((step - 1) * tokens - versions) / tokens)
            stats.mean("completion_logprob", logprobs / tokens)
        stats.mean("equal_rewards_share", [not self._varies(group) for group in groups])
        stats.maximum("epoch", [group.example.epoch for group in groups])
        stats.set({"rows": len(groups), **self._rollouts.metrics()})
