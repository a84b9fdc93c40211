"""The output layer and the softmax in one step, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor

from rljob_worker.modeling.outputs import Outputs, Wants

CHUNK_LOGITS = 1 << 26  # 256 MiB in float32


def language_outputs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Outputs:
    """`hidden` is [tokens, width] and `weight` [vocabulary, width]."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return Outputs(*_ChunkedHead.apply(hidden.to(dtype), weight.to(dtype), targets, temperature, wants))


def outputs_from_logits(logits: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Outputs:
    """The same from logits that a model computed itself."""
    return Outputs(*_measure(logits.float(), targets, temperature, wants)[1:])


def _measure(logits: Tensor, targets: Tensor, temperature: float, wants: Wants) -> tuple[Tensor, ...]:
    """The whole distribution's log-probabilities, then the first four fields of Outputs."""
    distribution = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    logprobs = distribution.gather(-1, targets[:, None])[:, 0]
    entropies = -(distribution.exp() * distribution).sum(-1) if wants.entropy else logits.new_empty(0)
    smallest, largest = logits.detach().aminmax(dim=-1) if wants.logit_range else logits.new_empty(2, 0)
    return distribution, logprobs, entropies, smallest, largest


class _ChunkedHead(torch.autograd.Function):
    """Keeps only the last chunk's distribution for the backward pass, and computes the others again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Any:
        rows = max(1, CHUNK_LOGITS // len(weight))
        chunks = []
        for states, tokens in zip(hidden.split(rows), targets.split(rows), strict=True):
            ctx.kept, *measures = _measure((states @ weight.T).float(), tokens, temperature, wants)
            chunks.append(measures)
        logprobs, entropies, smallest, largest = map(torch.cat, zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, weight, targets, entropies)
        ctx.rows, ctx.temperature = rows, temperature
        ctx.mark_non_differentiable(smallest, largest)
        return logprobs, entropies, smallest, largest

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor, d_entropies: Tensor, *unused: Tensor) -> Any:
        hidden, weight, targets, entropies = ctx.saved_tensors
        d_hidden, d_weight = torch.empty_like(hidden), None
        for start in reversed(range(0, max(len(hidden), 1), ctx.rows)):
            chunk = slice(start, start + ctx.rows)
            distribution, ctx.kept = ctx.kept, None
            if distribution is None:
                distribution = (hidden[chunk] @ weight.T).float().div_(ctx.temperature).log_softmax(-1)
            pull = d_logprobs[chunk, None] / ctx.temperature
            factor = -pull
            if len(entropies):
                factor = factor - d_entropies[chunk, None] / ctx.temperature * (distribution + entropies[chunk, None])
            d_logits = distribution.exp_().mul_(factor).scatter_add_(1, targets[chunk, None], pull).to(weight.dtype)
            d_hidden[chunk] = d_logits @ weight
            if ctx.needs_input_grad[1]:
                share = (d_logits.T @ hidden[chunk]).float()
                d_weight = share if d_weight is None else d_weight.add_(share)
        return d_hidden, d_weight, None, None, None
