"""GRPO: a sample's advantage is how much better it did than the others of its prompt."""

import torch
from torch import Tensor

from rljob_worker.algorithms.base import ModelCalls
from rljob_worker.algorithms.policy_gradient import PolicyGradient
from rljob_worker.algorithms.terms import Episodes, centred, spread_of
from rljob_worker.core.batch import Batch


class Grpo(PolicyGradient):
    def with_advantages(self, batch: Batch, kl_penalties: Tensor, models: ModelCalls) -> Batch:
        episodes = Episodes(batch)
        rewards = episodes.shared(batch.per_sequence["reward"]) - episodes.sum(batch.sum_per_sequence(kl_penalties))
        scored = ~rewards.isnan()  # distillation keeps the samples that no reward applies to
        advantages = torch.zeros_like(rewards)
        for members in filter(len, (group[scored[group]] for group in episodes.by_group)):
            advantages[members] = self._within_group(rewards[members])
        if self.settings.advantage_scale == "batch":
            advantages /= spread_of(rewards[scored])
        self.stats.mean("advantage_size", advantages.abs())
        batch = batch.with_per_token(advantage=batch.spread(advantages.float()[episodes.of_sequence]))
        if self.settings.mask_truncated:
            return batch.select((~batch.per_sequence["truncated"]).nonzero().flatten())
        return batch

    def _within_group(self, rewards: Tensor) -> Tensor:
        advantages = centred(rewards)
        if self.settings.baseline == "leaveOneOut":
            # r - mean(the others) is n / (n - 1) times r - mean(all).
            advantages = advantages * len(rewards) / max(len(rewards) - 1, 1)
        return advantages / spread_of(rewards) if self.settings.advantage_scale == "group" else advantages
