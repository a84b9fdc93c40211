"""The arithmetic that several algorithms share."""

import math

import torch
from torch import Tensor

from rljob_worker.core.batch import Batch

# exp() of more than this overflows on the way to a gradient.
_MAX_LOG_RATIO = 20.0
_SMALLEST_SPREAD = 1e-4


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp_()


def kl_estimate(estimator: str, logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Per token: an estimate of KL(policy, reference) from the policy's samples."""
    log_ratio = logprobs - reference_logprobs
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(min=-_MAX_LOG_RATIO)
    return torch.expm1(-log_ratio) + log_ratio


def centred(values: Tensor) -> Tensor:
    """Less their mean. Equal values give exactly 0, and no rounding error that scaling would blow up."""
    shifted = values - values[0]
    return shifted - shifted.mean()


def spread_of(values: Tensor) -> Tensor:
    """The standard deviation, kept off 0 so that it can divide."""
    return (values.std() if len(values) > 1 else values.new_zeros(())) + _SMALLEST_SPREAD


def whitened(values: Tensor) -> Tensor:
    return centred(values) / spread_of(values)


def token_mean_weights(batch: Batch) -> Tensor:
    """Per token: the weights that make a sum over the batch's parts the mean over all of its tokens."""
    return torch.tensor(1 / max(int(batch.loss_lengths.sum()), 1)).expand(len(batch.sequence_of_token))


def whitened_over_tokens(batch: Batch, per_token: Tensor) -> Tensor:
    count = int(batch.loss_lengths.sum())
    deviations = per_token - (batch.sum_per_sequence(per_token.double()).sum() / count).float()
    variance = batch.sum_per_sequence(deviations.double().square()).sum() / max(count - 1, 1)
    return deviations / (variance.sqrt().float() + _SMALLEST_SPREAD)


class Episodes:
    """Which sequences make up one sample. They have one reward, and get one advantage."""

    def __init__(self, batch: Batch) -> None:
        numbers = batch.per_sequence.get("episode", torch.arange(len(batch)))
        self._numbers, self.of_sequence = numbers.unique(return_inverse=True)
        self.by_group = [self.of_sequence[members].unique() for members in batch.group_members()]

    def __len__(self) -> int:
        return len(self._numbers)

    def sum(self, per_sequence: Tensor) -> Tensor:
        return per_sequence.new_zeros(len(self)).index_add(0, self.of_sequence, per_sequence)

    def shared(self, per_sequence: Tensor) -> Tensor:
        """Per episode: a value that its sequences have in common."""
        return per_sequence.new_zeros(len(self)).index_copy(0, self.of_sequence, per_sequence)


def mean_advantages(batch: Batch) -> dict[int, float]:
    """By episode number: the mean over its tokens of the `advantage` that an algorithm has attached, if any."""
    advantages = batch.per_token.get("advantage")
    if advantages is None or advantages.ndim != 1 or "episode" not in batch.per_sequence or not len(batch):
        return {}
    episodes = Episodes(batch)
    means = episodes.sum(batch.sum_per_sequence(advantages.double())) / episodes.sum(batch.loss_lengths)
    numbered = zip(episodes.shared(batch.per_sequence["episode"]).tolist(), means.tolist(), strict=True)
    return {number: mean for number, mean in numbered if math.isfinite(mean)}
