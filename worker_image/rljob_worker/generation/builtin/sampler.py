"""Draws each sequence's next token, without sorting the vocabulary and without waiting for the device."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rljob_worker.core.records import derive_seed
from rljob_worker.generation.base import Sampling
from rljob_worker.runtime.devices import upload

_BLOCK = 128  # tokens whose probabilities are added up before one of them is chosen
_MISSES = 1e-7  # the share of top-p draws that may run out of tries; they take the likeliest token


def draw(
    logits: Tensor, sampling: Sampling, seeds_and_positions: list[tuple[int, int]], barred: int | None = None
) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities, which barring a token changes no more than top-k does.

    A token takes a few uniform numbers that depend only on its seed and position. So it costs less than noise for the
    whole vocabulary, and a sample comes out the same in any batch and across an interruption.
    """
    distribution = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
    if barred is not None:
        distribution[:, barred].fill_(-torch.inf)
    if sampling.temperature == 0:
        tokens = distribution.argmax(-1, keepdim=True)
    else:
        tries = 1 if sampling.top_k else _tries(sampling.top_p)
        uniforms = upload(_uniforms(seeds_and_positions, tries), logits.device)
        if sampling.top_k:
            tokens = _among_likeliest(distribution, sampling, uniforms[0])
        elif sampling.top_p < 1:
            tokens = _within_nucleus(distribution.exp(), sampling.top_p, uniforms)
        else:
            tokens = _choose(distribution.exp(), uniforms[0])
    return tokens[:, 0], distribution.gather(1, tokens)[:, 0]


def _uniforms(keys: list[tuple[int, int]], tries: int) -> Tensor:
    """[tries, rows, 1], in (0, 1], so that a token without probability is never the first to reach one."""
    seeds = [np.array([derive_seed(*key) for key in keys], dtype=np.uint64)]
    while len(seeds) < tries:  # Knuth's 64-bit generator, whose upper bits are the good ones
        seeds.append((seeds[-1] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)) % np.uint64(2**63))
    return (torch.from_numpy(np.stack(seeds).astype(np.float64))[..., None] + 1) / 2**63


def _choose(weights: Tensor, uniform: Tensor) -> Tensor:
    """First a block of tokens, and then one in it, since a running sum over all of them is slow."""
    extra = -weights.shape[1] % _BLOCK
    blocks = (pad(weights, (0, extra)) if extra else weights).unflatten(1, (-1, _BLOCK))
    block, rest = _reach(blocks.sum(-1), uniform)
    within, _ = _reach(blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0], rest)
    return (block * _BLOCK + within).clamp_(max=weights.shape[1] - 1)


def _reach(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Where the running sum first reaches this share of the whole, and what share of that weight it took."""
    sums = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    goal = share * sums[:, -1:]
    after = torch.searchsorted(sums, goal).clamp_(1, weights.shape[1])
    before = sums.gather(1, after - 1)
    return after - 1, (goal - before) / (sums.gather(1, after) - before)


def _among_likeliest(distribution: Tensor, sampling: Sampling, uniform: Tensor) -> Tensor:
    """Top-k, then top-p of what is left."""
    logprobs, tokens = distribution.topk(min(sampling.top_k, distribution.shape[1]))
    weights = logprobs.exp()
    sums = weights.cumsum(-1)
    return tokens.gather(
        1, _reach(weights.masked_fill_(sums - weights >= sampling.top_p * sums[:, -1:], 0), uniform)[0]
    )


def _within_nucleus(weights: Tensor, top_p: float, uniforms: Tensor) -> Tensor:
    """A token is in the nucleus if the likelier ones add up to less than `top_p`. If not, it draws among those."""
    tokens, settled = weights.argmax(-1, keepdim=True), torch.zeros_like(uniforms[0], dtype=torch.bool)
    for uniform in uniforms:
        drawn = _choose(weights, uniform)
        weights = weights.masked_fill_(weights <= weights.gather(1, drawn), 0)
        tokens = torch.where(~settled & (inside := weights.sum(-1, keepdim=True) < top_p), drawn, tokens)
        settled |= inside
    return tokens


@cache
def _tries(top_p: float) -> int:
    """Each try leaves at most a uniform share of the last one's weight, so the misses are at most Poisson."""
    mean, tries = -math.log(top_p), 1
    exactly = at_most = top_p
    while 1 - at_most > _MISSES:
        exactly *= mean / tries
        at_most, tries = at_most + exactly, tries + 1
    return tries
