"""PPO: per-token advantages from a critic that is trained beside the actor."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rljob_worker.algorithms.base import ModelCalls, Update
from rljob_worker.algorithms.policy_gradient import PolicyGradient
from rljob_worker.algorithms.terms import Episodes, whitened, whitened_over_tokens
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs


class Ppo(PolicyGradient):
    def with_advantages(self, batch: Batch, kl_penalties: Tensor, models: ModelCalls) -> Batch:
        scores = batch.per_sequence["reward"]
        if self.settings.normalize_rewards:
            episodes = Episodes(batch)
            scores = whitened(episodes.shared(scores))[episodes.of_sequence]
        sequences, lengths = batch.sequence_of_token.unique_consecutive(return_counts=True)
        rewards = (-kl_penalties).index_add(0, lengths.cumsum(0) - 1, scores.float()[sequences])
        values = models.forward("critic_inf", batch).values
        advantages = _gae(rewards, values, lengths, self.settings.gamma, self.settings.gae_lambda)
        returns = advantages + values
        if self.settings.normalize_advantages:
            advantages = whitened_over_tokens(batch, advantages)
        self.stats.mean("advantage_size", advantages.abs())
        return batch.with_per_token(advantage=advantages, old_values=values, returns=returns)

    def mini_batch_updates(self, batch: Batch) -> Iterator[Update]:
        yield Update("critic", batch, self.critic_loss)
        yield from super().mini_batch_updates(batch)

    def critic_loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        return (torch.maximum(*self._squared_errors(batch, outputs.values)) / 2 * batch.per_token["weight"]).sum()

    def measure(self, update: Update, outputs: Outputs) -> None:
        if update.model == "actor":
            super().measure(update, outputs)
            return
        plain, clipped = self._squared_errors(update.batch, outputs.values)
        self.stats.mean("value", outputs.values)
        self.stats.mean("return", update.batch.per_token["returns"])
        self.stats.mean("clipped_share", clipped > plain)

    def _squared_errors(self, batch: Batch, values: Tensor) -> tuple[Tensor, Tensor]:
        old, returns, clip = batch.per_token["old_values"], batch.per_token["returns"], self.settings.value_clip
        return (values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()


def _gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates, for all sequences at once, from their last tokens back to their first."""
    ends = lengths.cumsum(0) - 1
    advantages = rewards + gamma * values.roll(-1).index_fill(0, ends, 0) - values
    for distance in range(1, max(lengths.tolist(), default=0)):
        tokens = ends[lengths > distance] - distance
        advantages[tokens] += gamma * gae_lambda * advantages[tokens + 1]
    return advantages
