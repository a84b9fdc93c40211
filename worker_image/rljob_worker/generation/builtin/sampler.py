"""Draws each sequence's next token."""

import torch
from torch import Tensor

from rljob_worker.generation.base import Sampling
from rljob_worker.records import derive_seed


def draw(logits: Tensor, sampling: Sampling, seeds_and_positions: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities.

    A token takes one uniform number that depends only on its seed and position. So it costs less than noise for the
    whole vocabulary, and a sample comes out the same in any batch and across an interruption.
    """
    distribution = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = distribution.argmax(-1, keepdim=True)
    else:
        # In (0, 1], so that a token without probability is never the first to reach it.
        uniform = logits.new_tensor([[(derive_seed(*key) + 1) / 2**63] for key in seeds_and_positions])
        candidates, probabilities = _narrow(distribution.softmax(-1), sampling)
        cumulative = probabilities.cumsum_(-1)
        tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp_(max=cumulative.shape[1] - 1)
        tokens = tokens if candidates is None else candidates.gather(1, tokens)
    return tokens[:, 0], distribution.gather(1, tokens)[:, 0]


def _narrow(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor | None, Tensor]:
    """Top-k, then top-p of what is left: the remaining tokens (None for all) and their probabilities."""
    if sampling.top_k == 0 and sampling.top_p == 1:
        return None, probabilities
    vocabulary = probabilities.shape[1]
    likeliest, tokens = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary))
    cumulative = likeliest.cumsum(-1)
    return tokens, likeliest.masked_fill_(cumulative - likeliest >= sampling.top_p * cumulative[:, -1:], 0)
