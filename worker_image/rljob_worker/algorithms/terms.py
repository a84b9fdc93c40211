"""The arithmetic that several algorithms share."""

import torch
from torch import Tensor

from rljob_worker.core.batch import Batch

# exp() of more than this overflows on the way to a gradient.
_MAX_LOG_RATIO = 20.0


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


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
    return (values.std() if len(values) > 1 else values.new_zeros(())) + 1e-4


def whitened(values: Tensor) -> Tensor:
    return centred(values) / spread_of(values)


def token_mean_weights(batch: Batch) -> Tensor:
    """Per token: the weights that make a sum over the batch's parts the mean over all of its tokens."""
    count = len(batch.sequence_of_token)
    return torch.full((count,), 1 / max(count, 1))
