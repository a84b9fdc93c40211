"""The decoupled policy loss of GRPO, PPO and distillation, which differ only in their advantages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from rljob_worker.algorithms.base import Algorithm, ModelCalls, Update
from rljob_worker.algorithms.terms import Episodes, kl_estimate, ratio_of, token_mean_weights
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs, Wants


class PolicyGradient(Algorithm, ABC):
    """Three policies meet here: the one that sampled, the old one from just before this step, and the current one."""

    @abstractmethod
    def with_advantages(self, batch: Batch, kl_penalties: Tensor, models: ModelCalls) -> Batch:
        """Attaches per-token `advantage`. `kl_penalties` is what each token takes off the reward."""

    def prepare(self, batch: Batch, models: ModelCalls) -> Batch:
        if self.settings.kl_coefficient:
            batch = batch.with_per_token(reference_logprobs=models.forward("ref_inf", batch).logprobs)
        penalties = torch.zeros(len(batch.sequence_of_token))
        if self.settings.kl_in == "reward":
            batch, old = self.logprobs_before_step(batch, models)
            kl = self._kl(batch, old)
            self.stats.mean("kl", kl)
            penalties = self.settings.kl_coefficient * kl
        batch = self.with_advantages(batch, penalties, models)
        # In a step's only update the current policy is the old one, which saves a forward pass.
        if self.settings.mini_batches * self.settings.update_epochs > 1 and "old_logprobs" not in batch.per_token:
            batch = self._with_old_logprobs(batch, self._with_a_gradient(batch), models)
        return batch

    def logprobs_before_step(self, batch: Batch, models: ModelCalls) -> tuple[Batch, Tensor]:
        """The old policy's, and a batch that remembers them. Unless a token is stale, the generator has given them."""
        if "old_logprobs" not in batch.per_token and batch.sum_per_sequence(batch.per_token["staleness"].sign()).any():
            batch = self._with_old_logprobs(batch, torch.arange(len(batch)), models)
        return batch, batch.per_token.get("old_logprobs", batch.per_token["sampled_logprobs"])

    def updates(self, batch: Batch) -> Iterator[Update]:
        for part in self.mini_batches(batch):
            yield from self.mini_batch_updates(part.with_per_token(weight=self._token_weights(part)))

    def mini_batch_updates(self, batch: Batch) -> Iterator[Update]:
        # The weights are already those of the whole mini-batch, so leaving sequences out keeps the denominator.
        if len(sequences := self._with_a_gradient(batch)):
            part = batch if len(sequences) == len(batch) else batch.select(sequences)
            yield Update("actor", part, self.loss, Wants(self.settings.entropy_coefficient > 0))

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        losses = -self._objective(batch, outputs.logprobs) * self._importance(batch, outputs.logprobs)
        if self.settings.kl_in == "loss":
            losses = losses + self.settings.kl_coefficient * self._kl(batch, outputs.logprobs)
        if self.settings.entropy_coefficient:
            losses = losses - self.settings.entropy_coefficient * outputs.entropies
        return (losses * batch.per_token["weight"]).sum()

    def measure(self, update: Update, outputs: Outputs) -> None:
        batch, logprobs = update.batch, outputs.logprobs
        self.stats.mean("clipped_share", self._is_clipped(batch, logprobs))
        importance = self._importance(batch, logprobs)
        self.stats.mean("importance_weight", importance)
        self.stats.mean("importance_capped_share", importance >= self.settings.importance_weight_cap)
        mismatch = (_old(batch, logprobs) - batch.per_token["sampled_logprobs"]).abs_()
        self.stats.mean("logprob_mismatch", mismatch)
        self.stats.maximum("logprob_mismatch_max", mismatch)
        self.stats.mean("entropy", outputs.entropies)
        if self.settings.kl_in == "loss":
            self.stats.mean("kl", self._kl(batch, logprobs))

    def _objective(self, batch: Batch, logprobs: Tensor) -> Tensor:
        ratio, advantage = self._ratio(batch, logprobs), batch.per_token["advantage"]
        clipped = ratio.clamp(*self.settings.ratio_range)
        if self.settings.policy_loss == "cispo":
            return clipped.detach() * advantage * logprobs
        return torch.minimum(advantage * ratio, advantage * clipped)

    def _is_clipped(self, batch: Batch, logprobs: Tensor) -> Tensor:
        ratio, advantage = self._ratio(batch, logprobs), batch.per_token["advantage"]
        low, high = self.settings.ratio_range
        if self.settings.policy_loss == "cispo":
            return (advantage != 0) & ((ratio > high) | (ratio < low))
        return torch.where(advantage > 0, ratio > high, (advantage < 0) & (ratio < low))

    def _ratio(self, batch: Batch, logprobs: Tensor) -> Tensor:
        """Per token: the current policy's probability over the old one's."""
        log_ratio = logprobs - _old(batch, logprobs)
        if self.settings.ratio_level == "sequence":
            log_ratio = batch.spread(batch.sum_per_sequence(log_ratio) / batch.loss_lengths.clamp(min=1))
        return ratio_of(log_ratio)

    def _importance(self, batch: Batch, logprobs: Tensor) -> Tensor:
        """Per token: the old policy's probability over the sampling one's, or 1 where that is not corrected."""
        ratio = ratio_of(_old(batch, logprobs) - batch.per_token["sampled_logprobs"])
        ratio = ratio.clamp(max=self.settings.importance_weight_cap)
        if self.settings.importance_correction == "always":
            return ratio
        return torch.where(batch.per_token["staleness"] > 0, ratio, 1)

    def _kl(self, batch: Batch, logprobs: Tensor) -> Tensor:
        estimator = self.settings.kl_estimator or ("k3" if self.settings.kl_in == "loss" else "k1")
        return kl_estimate(estimator, logprobs, batch.per_token["reference_logprobs"])

    def _token_weights(self, batch: Batch) -> Tensor:
        if self.settings.loss_averaging == "token":
            return token_mean_weights(batch)
        episodes = Episodes(batch)
        lengths = episodes.sum(batch.loss_lengths)
        if self.settings.loss_averaging == "constant":
            lengths = torch.full_like(lengths, self.spec.sampling.max_new_tokens)
        return batch.spread(1 / (lengths[episodes.of_sequence] * len(episodes)))

    def _with_a_gradient(self, batch: Batch) -> Tensor:
        """The indices of the sequences that add anything to the loss."""
        if self.settings.kl_in == "loss" or self.settings.entropy_coefficient:
            return torch.arange(len(batch))
        return batch.sum_per_sequence(batch.per_token["advantage"].abs()).nonzero().flatten()

    def _with_old_logprobs(self, batch: Batch, sequences: Tensor, models: ModelCalls) -> Batch:
        logprobs = batch.per_token["sampled_logprobs"].clone()
        if len(sequences):
            logprobs[batch.token_indices(sequences)] = models.forward("actor_inf", batch.select(sequences)).logprobs
        return batch.with_per_token(old_logprobs=logprobs)


def _old(batch: Batch, logprobs: Tensor) -> Tensor:
    return batch.per_token.get("old_logprobs", logprobs.detach())
