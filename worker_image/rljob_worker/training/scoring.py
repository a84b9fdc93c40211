"""Finishes the scoring of sampled groups and says how they did, in training and in evaluation alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from rljob_api.images import MAX_THUMBNAIL_BYTES
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.pictures import thumbnail
from rljob_worker.core.records import Episode, Group, Image, Sample
from rljob_worker.replicas.models import Models
from rljob_worker.rewards.model import score_with_models
from rljob_worker.rewards.total import is_unjudged, total_reward
from rljob_worker.training.context import Context
from rljob_worker.training.episode_metrics import record_episodes

_MAX_THUMBNAILS = 4


def image_fields(images: Sequence[Image], with_thumbnails: bool) -> dict[str, Any]:
    shown = images[:_MAX_THUMBNAILS] if with_thumbnails else ()
    thumbnails = [thumbnail(image, MAX_THUMBNAIL_BYTES // len(shown)) for image in shown]
    return ({"images": len(images)} if images else {}) | ({"thumbnails": thumbnails} if thumbnails else {})


def episode_fields(episode: Episode) -> dict[str, Any]:
    problem = {"problem": episode.problem} if episode.problem else {}
    return {"messages": episode.prompt + episode.messages, "ending": episode.ending, **problem}


@dataclass(frozen=True)
class Scoring:
    context: Context
    models: Models
    tokenizer: Any

    def add_model_rewards(self, groups: list[Group]) -> list[Group]:
        if not self.models.rewards:
            return groups
        with self.context.stats.timed("rew_inf"):
            return score_with_models(groups, self.context.spec.rewards, self.models)

    def rewards(self, group: Group) -> list[float]:
        """The weighted sum of each sample that has one."""
        return [reward for reward in map(self._total, group.samples) if reward is not None]

    def trainable(self, groups: Sequence[Group]) -> list[Group]:
        """Without the samples that nothing can be learnt from, which are neither better nor worse than the others."""
        kept = (replace(group, samples=tuple(filter(self._is_trainable, group.samples))) for group in groups)
        return [group for group in kept if group.samples]

    def totals(self, groups: Sequence[Group]) -> list[float]:
        """The weighted sum of every sample, or NaN."""
        totals = (self._total(sample) for group in groups for sample in group.samples)
        return [math.nan if total is None else total for total in totals]

    def record(self, groups: Sequence[Group]) -> None:
        stats, samples = self.context.stats, [sample for group in groups for sample in group.samples]
        self.record_outcomes(groups)
        record_episodes(stats, samples)
        stats.total("completion_tokens", [sample.length for sample in samples])

    def record_outcomes(self, groups: Sequence[Group]) -> None:
        stats, samples = self.context.stats, [sample for group in groups for sample in group.samples]
        if self._summed:
            stats.mean("reward", [reward for group in groups for reward in self.rewards(group)])
        stats.mean("unscored_share", [self._total(sample) is None for sample in samples])
        for name in sorted({name for sample in samples for name in sample.rewards}):
            values = [sample.rewards.get(name) for sample in samples if not sample.broken]
            stats.mean(f"reward/{name}", [value for value in values if value is not None])
        stats.mean("completion_length", [sample.length for sample in samples])
        stats.mean("truncated_share", [sample.truncated for sample in samples])

    def lines(self, step: int, group: Group, with_thumbnails: bool = True) -> list[dict[str, Any]]:
        """The group's samples as lines of samples.jsonl. Only the first has the rendered prompt and thumbnails."""
        row = group.example.row
        return [
            {
                "step": step,
                "prompt": row.prompt,
                **({"rendered_prompt": self._rendered(group)} if index == 0 else {}),
                "completion": sample.text,
                "reward": self._total(sample) if self._summed else None,
                "rewards": sample.rewards,
                "truncated": sample.truncated,
                "split": row.split,
                "source": row.source,
                "row": row.id,
                "epoch": group.example.epoch,
                "group_size": len(group.samples),
                "versions": [int(sample.versions.min()), int(sample.versions.max())] if sample.length else [],
                **(episode_fields(sample.episode) if sample.episode else {}),
                **image_fields(row.images, with_thumbnails and index == 0),
            }
            for index, sample in enumerate(group.samples)
        ]

    def _rendered(self, group: Group) -> str:
        """What the model was given before its first token. An image's run of placeholders stands once."""
        ids = group.prompt_ids
        for trace in group.samples[0].traces[:1] if group.samples[0].episode else ():  # with tools, and after reset
            ids = trace.ids[: trace.loss_mask.argmax()].tolist()
        if group.example.row.images:
            special = set(self.tokenizer.get_added_vocab().values())
            ids = [token for token, run in groupby(ids) for _ in ([token] if token in special else run)]
        return str(self.tokenizer.decode(ids))

    @cached_property
    def _summed(self) -> list[RewardSpec]:
        return self.context.spec.summed_rewards

    def _is_trainable(self, sample: Sample) -> bool:
        if self.context.spec.algorithm.name == "distill":  # the teacher speaks where no reward applies
            return not sample.broken and not is_unjudged(self._summed, sample.rewards)
        return self._total(sample) is not None

    def _total(self, sample: Sample) -> float | None:
        if sample.broken:
            return None
        total = total_reward(self._summed, sample.rewards)
        # A rehearsal must try its updates, whatever a reward makes of a random model's text.
        return 0.0 if total is None and self.context.spec.rehearsal else total
