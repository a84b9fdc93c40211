"""Evaluation on held-out rows: rewards and pass@k where the algorithm samples, and its loss where it does not."""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

from rljob_worker.core.records import Group
from rljob_worker.data.loading import Dataset
from rljob_worker.generation.base import Sampling
from rljob_worker.rewards.total import reaches, total_reward
from rljob_worker.rollouts.base import Rollouts
from rljob_worker.training.context import Context
from rljob_worker.training.dealer import Dealer
from rljob_worker.training.feeds import SampleLines
from rljob_worker.training.hooks import Hook
from rljob_worker.training.scoring import Scoring
from rljob_worker.training.trainer import Trainer

_MIN_CHUNK_ROWS = 64
_REHEARSAL_ROWS = 4
_ROWS_WITH_THUMBNAILS = 64  # of each source


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _standard_error(lines: SampleLines) -> dict[str, float]:
    """Of the mean reward. It goes by rows, since the samples of one row are alike."""
    by_row: dict[tuple[str, int], list[float]] = defaultdict(list)
    for line in (line for line in lines if line["reward"] is not None):
        by_row[line["source"], line["row"]].append(line["reward"])
    means = list(map(fmean, by_row.values()))
    return {"reward_stderr": stdev(means) / math.sqrt(len(means))} if len(means) > 1 else {}


@dataclass(frozen=True)
class Evaluation(ABC):
    """Records each source's metrics under `eval/<source>/`, and those of all sources together under `eval/`."""

    context: Context
    sources: dict[str, Dataset]

    def due(self, step: int) -> bool:
        every = self.context.spec.evaluation.every_steps
        return bool(self.sources) and (step in (0, self.context.total_steps) or bool(every and step % every == 0))

    def start(self) -> None:  # noqa: B027
        """Of the weights that were published last."""

    def ready(self) -> bool:
        """A collective. Until it is, the job may train on."""
        return True

    def finish(self, step: int) -> SampleLines:
        """Returns every sample, on the first rank."""
        lines: SampleLines = []
        with self.context.stats.timed("evaluation"), self.context.stats.scope("eval"):
            for source, rows in self._chunks():
                self.context.stop_if_asked()
                self.context.reporter.progress(f"evaluating {source}")
                lines += self._evaluate(step, source, rows)
        return lines

    def _chunks(self) -> Iterator[tuple[str, range]]:
        spec = self.context.spec
        size = max(spec.batch_size, _MIN_CHUNK_ROWS)
        for source, dataset in self.sources.items():
            rows = min(len(dataset), _REHEARSAL_ROWS) if spec.rehearsal else len(dataset)
            for start in range(0, rows, size):
                yield source, range(start, min(start + size, rows))

    @abstractmethod
    def _evaluate(self, step: int, source: str, rows: range) -> SampleLines: ...


@dataclass(frozen=True)
class LossEvaluation(Evaluation):
    trainer: Trainer
    dealer: Dealer

    def _evaluate(self, step: int, source: str, rows: range) -> SampleLines:
        stats = self.context.stats
        with stats.scope(source):
            losses = self.trainer.held_out_losses(step, self.dealer.rows(self.sources[source], rows))
        for loss, size in losses:
            stats.mean("loss", loss, weight=size)
            stats.mean(f"{source}/loss", loss, weight=size)
        return []


@dataclass(frozen=True)
class RewardEvaluation(Evaluation):
    rollouts: Rollouts
    sampling: Sampling
    scoring: Scoring
    post_process: Hook
    dealer: Dealer
    _started: deque[list[Future[Group]]] = field(default_factory=deque)  # for each chunk

    def start(self) -> None:
        if self.context.spec.algorithm.max_staleness:
            self._started.extend(self._start(source, rows) for source, rows in self._chunks())

    def ready(self) -> bool:
        return not self.context.ranks.any(any(not group.done() for chunk in self._started for group in chunk))

    def finish(self, step: int) -> SampleLines:
        lines = super().finish(step)
        with self.context.stats.scope("eval"):
            self.context.stats.set(_standard_error(lines))
            self.context.stats.set(self.post_process.metrics(step, copy.deepcopy(lines)))
        return lines

    @property
    def _samples(self) -> int:
        return self.context.spec.evaluation.samples_per_prompt or self.context.spec.algorithm.evaluation_samples

    def _start(self, source: str, rows: range) -> list[Future[Group]]:
        temperature = self.context.spec.evaluation.temperature
        sampling = self.sampling if temperature is None else replace(self.sampling, temperature=temperature)
        return self.rollouts.start(self.sources[source], rows, self._samples, sampling)

    def _evaluate(self, step: int, source: str, rows: range) -> SampleLines:
        started = self._started.popleft() if self._started else self._start(source, rows)
        groups = self.scoring.add_model_rewards(self.rollouts.finish(started))
        self._record(groups, self._samples)
        with self.context.stats.scope(source):
            self._record(groups, self._samples)
        self._record_teacher_kl(step, source, groups)
        return [
            {**line, "answer": group.example.row.answer}
            for group in groups
            for line in self.scoring.lines(step, group, group.example.row.id < _ROWS_WITH_THUMBNAILS)
        ]

    def _record_teacher_kl(self, step: int, source: str, groups: list[Group]) -> None:
        """A collective. At another temperature, the samples would not be those of the policy that is trained."""
        spec, stats = self.context.spec, self.context.stats
        if spec.models.teacher and spec.evaluation.temperature in (None, spec.sampling.temperature):
            batch, _ = self.dealer.tokens(groups, step + 1)
            if len(batch):
                kl = batch.per_token["sampled_logprobs"] - self.scoring.models.forward("teacher_inf", batch).logprobs
                stats.mean("teacher_kl", kl)
                stats.mean(f"{source}/teacher_kl", kl)

    def _passing_rewards(self, group: Group) -> list[float]:
        """What pass@k goes by, of each sample that has it. A reward that failed gives its errorScore."""
        if (name := self.context.spec.evaluation.pass_reward) is None:
            return self.scoring.rewards(group)
        alone = [each.model_copy(update={"weight": 1}) for each in self.context.spec.summed_rewards if each.key == name]
        values = (total_reward(alone, sample.rewards) for sample in group.samples if not sample.broken)
        return [value for value in values if value is not None]

    def _record(self, groups: list[Group], samples: int) -> None:
        self.scoring.record(groups)
        if not self.context.spec.summed_rewards:
            return
        threshold = self.context.spec.evaluation.pass_threshold
        scored = filter(None, map(self._passing_rewards, groups))
        counts = [(len(rewards), sum(reaches(reward, threshold) for reward in rewards)) for rewards in scored]
        for k in sorted({samples, *(1 << power for power in range(samples.bit_length()))}):
            self.context.stats.mean(f"pass@{k}", [pass_at(min(k, size), size, passed) for size, passed in counts])
