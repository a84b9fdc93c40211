"""The output layer and the softmax in one step, a slab of the vocabulary at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rljob_api.memory import CHUNK_LOGITS
from rljob_worker.modeling.cpu.products import weight_gradient
from rljob_worker.modeling.cuda.fusing import fused
from rljob_worker.modeling.leaves import Examples, Leaf
from rljob_worker.modeling.outputs import Outputs, Wants
from rljob_worker.modeling.wide_product import wide_product

_ALIGNMENT = 128  # of a slab's size, without which a GPU's products are slow

# Stacks every rank's values, and lets gradients through to this rank's.
Gather = Callable[[Tensor], Tensor]


def logit_scale(config: Any) -> float:
    """What a model multiplies its output layer's result by."""
    text = config.get_text_config()
    return float(getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)


def as_one_product(hidden: Tensor, layer: Any, scale: float) -> tuple[Tensor, Tensor]:
    """Factors whose product is the logits. A bias becomes a further column of the weight."""
    weight = layer.weight
    if getattr(layer, "bias", None) is not None:
        hidden, weight = pad(hidden, (0, 8), value=1.0), torch.cat([weight, pad(layer.bias[:, None], (0, 7))], 1)
    return hidden if scale == 1 else hidden * scale, weight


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
        entropies=_entropy_of_mixture(log_shares, gather(own.entropies)) if wants.entropy else nothing,
        min_logits=gather(own.min_logits).amin(0) if wants.logit_range else nothing,
        max_logits=gather(own.max_logits).amax(0) if wants.logit_range else nothing,
    )


def _over_vocabulary(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, wants: Wants
) -> tuple[Outputs, Tensor]:
    """Also gives the logarithm of the softmax's denominator."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    log_total, *measures = _Head.apply(hidden.to(dtype), weight.to(dtype), targets, temperature, wants)
    return Outputs(*measures), log_total


def outputs_from_logits(logits: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Outputs:
    """The same from logits that a model computed itself."""
    logits = logits.float()
    log_total, *measures = _plain_measure(logits, temperature, wants.entropy, wants.logit_range)
    return Outputs(logits.gather(1, targets[:, None])[:, 0] / temperature - log_total, *measures)


def _entropy_of_mixture(log_shares: Tensor, entropies: Tensor) -> Tensor:
    return (log_shares.exp() * (entropies - log_shares)).sum(0)


def _plain_measure(logits: Tensor, temperature: float, entropy: bool, logit_range: bool) -> tuple[Tensor, ...]:
    """For each row: the softmax's log-denominator, its entropy, and the smallest and largest logit."""
    scaled, nothing = logits if temperature == 1 else logits / temperature, logits.new_empty(0)
    distribution = scaled.log_softmax(-1)  # on a CPU one pass, where `logsumexp` takes four
    return (
        scaled[:, 0] - distribution[:, 0],
        -(distribution.exp() * distribution).sum(-1) if entropy else nothing,
        logits.detach().amin(-1) if logit_range else nothing,
        logits.detach().amax(-1) if logit_range else nothing,
    )


def _plain_slope(
    logits: Tensor, log_total: Tensor, level: Tensor, tilt: Tensor | None, temperature: float, dtype: torch.dtype
) -> Tensor:
    """The gradient of each logit that is no target: p * (level + tilt * log p). The three others are columns."""
    logprobs = torch.add(-log_total, logits, alpha=1 / temperature)
    factor = level if tilt is None else torch.addcmul(level, tilt, logprobs)
    return logprobs.exp_().mul_(factor).to(dtype)


def _slope_examples(like: Examples) -> list[tuple[Any, ...]]:
    logits, (log_total, level, tilt) = like(99, 4096).float(), like(3, 99, 1).float()
    return [(logits, log_total, level, tilt, 0.7, like.dtype)]


_measure = Leaf(
    "the softmax",
    _plain_measure,
    lambda like: [(like(99, 4096).float(), 0.7, True, True)],
    cuda=fused(_plain_measure, varying=2),
)
_slope = Leaf("the softmax's gradient", _plain_slope, _slope_examples, cuda=fused(_plain_slope, varying=2))


def _slabs(tokens: int, vocabulary: int) -> list[slice]:
    size = max(1, CHUNK_LOGITS // max(tokens, 1))
    size = size // _ALIGNMENT * _ALIGNMENT or size
    return [slice(start, min(start + size, vocabulary)) for start in range(0, vocabulary, size)]


def _within(slab: slice, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in the slab, and whether it is there at all."""
    columns = (targets.clamp(slab.start, slab.stop - 1) - slab.start)[:, None]
    return columns, columns == targets[:, None] - slab.start


class _Head(torch.autograd.Function):
    """A slab meets all the tokens at once, so each row of the weight's gradient is made once, by one product.

    It keeps only the last slab's logits for the backward pass, and computes the others again.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, wants: Wants) -> Any:
        chosen, measures = hidden.new_zeros(len(hidden), 1, dtype=torch.float32), []
        for slab in _slabs(len(hidden), len(weight)):
            ctx.logits = None  # before the next ones are made
            ctx.logits = wide_product(hidden, weight[slab])
            measures.append(_measure(ctx.logits, temperature, wants.entropy, wants.logit_range))
            columns, present = _within(slab, targets)
            chosen = torch.where(present, ctx.logits.gather(1, columns), chosen)
        log_totals, entropies, smallest, largest = map(torch.stack, zip(*measures, strict=True))
        log_total, smallest, largest = log_totals.logsumexp(0), smallest.amin(0), largest.amax(0)
        logprobs = chosen[:, 0] / temperature - log_total
        entropy = _entropy_of_mixture(log_totals - log_total, entropies) if wants.entropy else chosen.new_empty(0)
        ctx.save_for_backward(hidden, weight, targets, log_total, logprobs, entropy)
        ctx.temperature = temperature
        ctx.mark_non_differentiable(smallest, largest)
        return log_total, logprobs, entropy, smallest, largest

    @staticmethod
    def backward(ctx: Any, d_log_total: Tensor, d_logprobs: Tensor, d_entropy: Tensor, *unused: Tensor) -> Any:
        hidden, weight, targets, *measures = ctx.saved_tensors
        log_total, logprobs, entropy = (column[:, None] for column in measures)
        pull = d_logprobs[:, None] / ctx.temperature
        level, tilt = d_log_total[:, None] / ctx.temperature - pull, None
        if len(entropy):
            tilt = -d_entropy[:, None] / ctx.temperature
            level = level + tilt * entropy
        # Rounded only after the two terms are added, since they nearly cancel for a likely token.
        at_target = (logprobs.exp() * (level if tilt is None else level + tilt * logprobs) + pull).to(weight.dtype)

        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for slab in reversed(_slabs(len(hidden), len(weight))):
            logits, ctx.logits = wide_product(hidden, weight[slab]) if ctx.logits is None else ctx.logits, None
            d_logits = _slope(logits, log_total, level, tilt, ctx.temperature, weight.dtype)
            del logits
            columns, present = _within(slab, targets)
            d_logits.scatter_(1, columns, torch.where(present, at_target, d_logits.gather(1, columns)))
            d_hidden += wide_product(d_logits, weight[slab].T)
            if d_weight is not None:
                weight_gradient(d_logits, hidden, out=d_weight[slab])
            del d_logits
        return d_hidden.to(hidden.dtype), d_weight, None, None, None
