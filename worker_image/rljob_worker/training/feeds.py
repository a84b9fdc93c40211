"""Where a step's batch comes from: the data itself, or scored samples of the actor."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, Protocol

import torch

from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Example, Group, Tokens
from rljob_worker.data.schedule import Schedule
from rljob_worker.rollouts.base import Rollouts
from rljob_worker.training.context import Context
from rljob_worker.training.replay import Replay
from rljob_worker.training.scoring import Scoring

SampleLines = list[dict[str, Any]]


class Feed(Protocol):
    def take(self, step: int) -> tuple[Batch, SampleLines]:
        """The step's batch, and its lines of samples.jsonl."""

    def publish(self, step: int) -> None:
        """The actor has been trained for `step` steps."""

    def state(self) -> dict[str, Any]: ...

    def load_state(self, state: dict[str, Any]) -> None: ...


def batch_of_examples(examples: Sequence[Example]) -> Batch:
    """Each example is a group. Preference pairs stay whole, with the chosen sequence first."""
    return Batch.of([example.sequences for example in examples], whole_groups=len(examples[0].sequences) > 1)


def batch_of_samples(groups: Sequence[Group], rewards: list[float], step: int) -> Batch:
    samples = [sample for group in groups for sample in group.samples]
    sequences = [[_joined(group.prompt_ids, sample.token_ids) for sample in group.samples] for group in groups]
    versions = torch.tensor([version for sample in samples for version in sample.versions], dtype=torch.long)
    batch = Batch.of(sequences).with_per_token(
        sampled_logprobs=torch.tensor([logprob for sample in samples for logprob in sample.logprobs]),
        staleness=step - 1 - versions,
    )
    return batch.with_per_sequence(
        reward=torch.tensor(rewards, dtype=torch.float64),
        truncated=torch.tensor([sample.truncated for sample in samples], dtype=torch.bool),
    )


def _joined(prompt: list[int], completion: list[int]) -> Tokens:
    return Tokens(prompt + completion, [False] * len(prompt) + [True] * len(completion))


def _rehearsed(batch: Batch) -> Batch:
    """A random model earns no reward and never stops, so a rehearsal would skip the updates that it is meant to try."""
    rewards = batch.per_sequence["reward"] + torch.arange(len(batch)) % 2
    return batch.with_per_sequence(reward=rewards, truncated=torch.zeros(len(batch), dtype=torch.bool))


class DataFeed:
    """The step alone decides the rows, so it has no state."""

    def __init__(self, context: Context, schedule: Schedule) -> None:
        self._stats, self._schedule = context.stats, schedule

    def take(self, step: int) -> tuple[Batch, SampleLines]:
        with self._stats.timed("data"):
            examples = self._schedule.batch(step - 1)
            self._stats.set({"epoch": examples[0].epoch, "rows": len(examples)})
            return batch_of_examples(examples), []

    def publish(self, step: int) -> None:
        pass

    def state(self) -> dict[str, Any]:
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        pass


class SampleFeed:
    def __init__(self, context: Context, rollouts: Rollouts, scoring: Scoring, replay: Replay | None) -> None:
        self._context, self._rollouts, self._scoring, self._replay = context, rollouts, scoring, replay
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
        self._record(step, sampled)
        if self._replay is not None:
            self._context.stats.set({"replay/kept_groups": len(self._replay)})
            groups = self._replay.choose(step, groups)
            self._context.stats.set({"replay/chosen_groups": len(groups)})
        groups = self._scoring.scored(groups)
        rewards = [reward for group in groups for reward in self._scoring.rewards(group)]
        lines = chain.from_iterable(self._scoring.lines(step, group) for group in sampled)
        batch = batch_of_samples(groups, rewards, step)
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
            if len(varied) < wanted:
                further = self._draw(step)
                sampled, varied = sampled + further, varied + list(filter(self._varies, further))
        self._context.stats.set({"resampled_rows": len(sampled) - wanted})
        return sampled, varied[:wanted]

    def _varies(self, group: Group) -> bool:
        return len(set(self._scoring.rewards(group))) > 1

    def _record(self, step: int, groups: list[Group]) -> None:
        stats, samples = self._context.stats, [sample for group in groups for sample in group.samples]
        staleness = step - 1 - torch.tensor([version for sample in samples for version in sample.versions])
        self._scoring.record(groups)
        if not self._scoring.scored(groups):
            self._context.reporter.warn(
                "A step had nothing to learn from: every reward gave None for every completion. "
                "Check the rewards with `rljob score`."
            )
        stats.maximum("staleness", staleness)
        stats.mean("staleness_mean", staleness)
        stats.mean("completion_logprob", [logprob for sample in samples for logprob in sample.logprobs])
        stats.mean("equal_rewards_share", [not self._varies(group) for group in groups])
        stats.maximum("epoch", [group.example.epoch for group in groups])
        stats.set({"rows": len(groups), **self._rollouts.metrics()})
