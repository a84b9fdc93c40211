"""The output layer and the softmax in one step, a chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rljob_api.memory import CHUNK_LOGITS
from rljob_worker.modeling.accumulation import running_gradient
from rljob_worker.modeling.outputs import Outputs, Wants
from rljob_worker.modeling.products import add_product, product

# Stacks every rank's values, and lets gradients through to this rank's.
Gather = Callable[[Tensor], Tensor]


def language_outputs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Outputs:
    """`hidden` is [tokens, width] and `weight` [vocabulary, width]."""
    return _over_vocabulary(hidden, weight, targets, temperature, wants)[0]


def sharded_language_outputs(
    hidden: Tensor, shard: Tensor, targets: Tensor, temperature: float, wants: Wants, rows: int, gather: Gather
) -> Outputs:
    """The same where each rank's `shard` is `rows` of the vocabulary, the last maybe fewer.

    Each rank takes a softmax over its own rows. The whole distribution is a mixture of those.
    """
    own, log_total = _over_vocabulary(hidden, shard, (targets % rows).clamp(max=len(shard) - 1), temperature, wants)
    log_shares = gather(log_total).log_softmax(0)
    nothing = hidden.new_empty(0, dtype=torch.float32)
    return Outputs(
        logprobs=(gather(own.logprobs) + log_shares).gather(0, (targets // rows)[None])[0],
        entropies=(log_shares.exp() * (gather(own.entropies) - log_shares)).sum(0) if wants.entropy else nothing,
        min_logits=gather(own.min_logits).amin(0) if wants.logit_range else nothing,
        max_logits=gather(own.max_logits).amax(0) if wants.logit_range else nothing,
    )


def _over_vocabulary(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, wants: Wants
) -> tuple[Outputs, Tensor]:
    """Also gives the logarithm of the softmax's denominator."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    log_total, *measures = _ChunkedHead.apply(hidden.to(dtype), weight.to(dtype), targets, temperature, wants)
    return Outputs(*measures), log_total


def outputs_from_logits(logits: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Outputs:
    """The same from logits that a model computed itself."""
    return Outputs(*_measure(logits.float(), targets, temperature, wants)[2:])


def _measure(logits: Tensor, targets: Tensor, temperature: float, wants: Wants) -> tuple[Tensor, ...]:
    """The whole distribution's log-probabilities, its log-denominator, then the first four fields of Outputs."""
    smallest, largest = logits.detach().aminmax(dim=-1) if wants.logit_range else logits.new_empty(2, 0)
    first = logits[:, 0] / temperature
    distribution = _log_softmax(logits, temperature)
    logprobs = distribution.gather(-1, targets[:, None])[:, 0]
    entropies = -(distribution.exp() * distribution).sum(-1) if wants.entropy else logits.new_empty(0)
    return distribution, first - distribution[:, 0], logprobs, entropies, smallest, largest


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    """Overwrites the logits, unless autograd needs them."""
    if logits.requires_grad:
        return (logits / temperature).log_softmax(-1)
    return torch.log_softmax(logits if temperature == 1 else logits.div_(temperature), -1, out=logits)


class _ChunkedHead(torch.autograd.Function):
    """Keeps only the last chunk's distribution for the backward pass, and computes the others again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Any:
        rows = max(1, CHUNK_LOGITS // len(weight))
        chunks = []
        for states, tokens in zip(hidden.split(rows), targets.split(rows), strict=True):
            ctx.kept = None  # before the next one is made
            ctx.kept, *measures = _measure(product(states, weight).float(), tokens, temperature, wants)
            chunks.append(measures)
        log_total, logprobs, entropies, smallest, largest = map(torch.cat, zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, weight, targets, entropies)
        ctx.rows, ctx.temperature, ctx.total = rows, temperature, running_gradient(weight)
        ctx.mark_non_differentiable(smallest, largest)
        return log_total, logprobs, entropies, smallest, largest

    @staticmethod
    def backward(ctx: Any, d_log_total: Tensor, d_logprobs: Tensor, d_entropies: Tensor, *unused: Tensor) -> Any:
        hidden, weight, targets, entropies = ctx.saved_tensors
        d_hidden, d_weight = torch.empty_like(hidden), ctx.total
        for start in reversed(range(0, max(len(hidden), 1), ctx.rows)):
            chunk = slice(start, start + ctx.rows)
            distribution, ctx.kept = ctx.kept, None
            if distribution is None:
                distribution = _log_softmax(product(hidden[chunk], weight).float(), ctx.temperature)
            pull = d_logprobs[chunk, None] / ctx.temperature
            factor = d_log_total[chunk, None] / ctx.temperature - pull
            if len(entropies):
                factor = factor - d_entropies[chunk, None] / ctx.temperature * (distribution + entropies[chunk, None])
            d_logits = distribution.exp_().mul_(factor).scatter_add_(1, targets[chunk, None], pull).to(weight.dtype)
            d_hidden[chunk] = product(d_logits, weight.T)
            if ctx.needs_input_grad[1]:
                d_weight = add_product(d_weight, d_logits, hidden[chunk])
        return d_hidden, d_weight if ctx.total is None else None, None, None, None
