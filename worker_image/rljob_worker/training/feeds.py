"""Where a step's batch comes from: the data itself, or scored samples of the actor."""

from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch

from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Group, Sample
from rljob_worker.data.dataset import Dataset
from rljob_worker.data.retirement import RetiringSchedule
from rljob_worker.data.schedule import Schedule
from rljob_worker.rewards.total import reaches
from rljob_worker.rollouts.base import Rollouts
from rljob_worker.training.context import Context
from rljob_worker.training.dealer import Dealer, Dealt
from rljob_worker.training.replay import Replay
from rljob_worker.training.scoring import Scoring

SampleLines = list[dict[str, Any]]


class Feed(Protocol):
    def take(self, step: int) -> Batch: ...

    def lines(self, step: int, advantages: dict[int, float]) -> SampleLines:
        """On the first rank, the lines of samples.jsonl for the batch just trained. `advantages` is by episode."""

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

    def take(self, step: int) -> Batch:
        with self._context.stats.timed("data"):
            draws, sources = self._schedule.draws(step - 1), self._schedule.source_rows
            self._context.stats.set({"epoch": max(draw.epoch for draw in draws), "rows": len(draws)})
            for name, rows in sources.items() if len(sources) > 1 else ():
                self._context.stats.set({f"source/{name}/rows": sum(draw.row in rows for draw in draws)})
            batch = self._next.result() if self._next else self._deal(self._dealer, step)
        if step < self._context.total_steps:
            self._next = self._dealer.ahead(lambda dealer: self._deal(dealer, step + 1))
        return batch

    def lines(self, step: int, advantages: dict[int, float]) -> SampleLines:
        return []

    def publish(self, step: int) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        pass

    def _deal(self, dealer: Dealer, step: int) -> Batch:
        return dealer.rows(self._dataset, [draw.row for draw in self._schedule.draws(step - 1)])


class SampleFeed:
    """Only the first rank has groups. It chooses among them, and deals their tokens out."""

    def __init__(
        self,
        context: Context,
        rollouts: Rollouts,
        scoring: Scoring,
        replay: Replay | None,
        dealer: Dealer,
        schedule: Schedule,
    ) -> None:
        self._context, self._rollouts, self._scoring, self._dealer = context, rollouts, scoring, dealer
        self._sources = list(schedule.source_rows)
        self._retiring = schedule if isinstance(schedule, RetiringSchedule) else None
        self._replay = replay if context.ranks.is_first else None
        algorithm = context.spec.algorithm
        # With replay or resampling, a step trains on other groups than the next batch's.
        self._deals_ahead = algorithm.max_staleness > 0 and not (replay is not None or algorithm.resample_rounds)
        self._next: Future[Dealt] | None = None
        # A stop in the middle of a step's sampling must not lose the rows that it has drawn.
        self._before_step: dict[str, Any] | None = None
        self._shown: list[tuple[dict[str, Any], int | None]] = []  # lines, each with its episode in the batch

    def take(self, step: int) -> Batch:
        spec = self._context.spec
        self._context.reporter.progress("generating")
        self._before_step = self._position()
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
        groups = self._scoring.trainable(groups)
        rewards = self._scoring.totals(groups)
        self._shown = list(islice(self._with_episodes(step, sampled, groups), spec.logging.samples_per_step))
        with self._context.stats.timed("data"):
            batch = self._dealer.samples(groups, rewards, step, self._next.result() if self._next else None)
        if self._deals_ahead and step < self._context.total_steps:
            upcoming = self._rollouts.upcoming()
            self._next = self._dealer.ahead(
                lambda dealer: dealer.tokens([each.result() for each in upcoming], step + 1)
            )
        return _rehearsed(batch) if spec.rehearsal else batch

    def lines(self, step: int, advantages: dict[int, float]) -> SampleLines:
        return [line | {"advantage": None if each is None else advantages.get(each)} for line, each in self._shown]

    def publish(self, step: int) -> None:
        self._context.reporter.progress("publishing weights")
        with self._context.stats.timed("publish"):
            self._rollouts.publish(step)

    def state(self) -> dict[str, Any]:
        replay = [] if self._replay is None else self._replay.state()
        return (self._before_step or self._position()) | {"replay": replay}

    def load_state(self, state: dict[str, Any]) -> None:
        self._rollouts.load_state(state["rollouts"])
        if self._retiring:
            self._retiring.load_state(state.get("retirement"), state["rollouts"]["batches_taken"])
        if self._replay is not None:
            self._replay.load_state(state["replay"])

    def _position(self) -> dict[str, Any]:
        return {"rollouts": self._rollouts.state(), "retirement": self._retiring and self._retiring.state()}

    def _with_episodes(
        self, step: int, sampled: list[Group], trained: list[Group]
    ) -> Iterator[tuple[dict[str, Any], int | None]]:
        """A sample is known by what it holds, since a replay selector hands back copies."""

        def identity(group: Group, sample: Sample) -> tuple[object, ...]:
            return group.example.row.id, group.example.epoch, sample.token_ids.tobytes(), *sample.rewards.values()

        rows = {group.example.row.id for group in sampled[: self._context.spec.logging.samples_per_step]}
        numbered = enumerate((group, sample) for group in trained for sample in group.samples)
        episodes = {identity(*pair): number for number, pair in numbered if pair[0].example.row.id in rows}
        for group in sampled:
            for line, sample in zip(self._scoring.lines(step, group), group.samples, strict=True):
                yield line, episodes.get(identity(group, sample))

    def _draw(self, step: int) -> list[Group]:
        with self._context.stats.timed("rollouts"):
            groups = self._rollouts.take(step)
        groups = self._scoring.add_model_rewards(groups)
        if self._retiring:
            self._retire(self._retiring, groups)
        return groups

    def _retire(self, schedule: RetiringSchedule, groups: list[Group]) -> None:
        """A completion without a reward has not been shown to solve its row."""
        rule, context = self._context.spec.data.retire_solved, self._context
        assert rule
        solved = [all(reaches(total, rule.reward) for total in self._scoring.totals([group])) for group in groups]
        schedule.note(context.ranks.broadcast(solved))
        context.stats.set({"data/retired_rows": schedule.retired_rows})
        if schedule.is_exhausted:
            context.reporter.warn("Every training row has been solved, so all are drawn again. Add harder ones.")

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
        if not self._scoring.trainable(groups) and not all(sample.broken for sample in samples):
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
        self._record_spread(groups)
        for name in self._sources if len(self._sources) > 1 else ():
            own = [group for group in groups if group.example.row.source == name]
            with stats.scope(f"source/{name}"):
                stats.set({"rows": len(own)})
                self._scoring.record_outcomes(own)
                self._record_spread(own)
        rewards = [reward for group in groups for reward in self._scoring.rewards(group)]
        if self._context.spec.summed_rewards:
            stats.minimum("reward_min", rewards)
            stats.maximum("reward_max", rewards)
        stats.maximum("epoch", [group.example.epoch for group in groups])
        stats.set({"rows": len(groups), **self._rollouts.metrics()})

    def _record_spread(self, groups: list[Group]) -> None:
        if self._context.spec.summed_rewards:
            self._context.stats.mean("equal_rewards_share", [not self._varies(group) for group in groups])
