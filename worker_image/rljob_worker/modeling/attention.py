"""Our attention function. It asks the `segments` argument of the model's forward which tokens see which."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from rljob_worker.modeling.apart import Apart
from rljob_worker.modeling.blockwise import PLAIN
from rljob_worker.modeling.cpu.attention import KERNEL
from rljob_worker.modeling.cuda import flash
from rljob_worker.modeling.cuda.fusing import fused
from rljob_worker.modeling.leaves import Examples, Leaf
from rljob_worker.modeling.passes import Parts, Pass, passes_ahead, passes_of
from rljob_worker.modeling.paths import Run

ATTENTION = "rljob"


class Form(NamedTuple):
    """How a layer attends."""

    scale: float
    window: int | None = None
    sinks: Tensor | None = None  # for each query head, the score of a key that has no value


# A recurrent or convolutional layer's own forward, from [rows, tokens, width] and maybe transformers' cache.
Mixer = Callable[[Tensor, Any], Tensor]


class Attends(Protocol):
    """The two ways in which tokens meet."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        """Takes and gives [tokens, heads, width]."""

    def recur(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Takes and gives [tokens, width]."""


@dataclass(frozen=True)
class Segments:
    """Attention within packed sequences, at the cost of each one's square and not the whole pack's."""

    runs: tuple[Run, ...]
    blocks: tuple[range, ...] = ()  # of places whose tokens all see each other
    _passes: dict[int | None, list[Pass]] = field(default_factory=dict, repr=False, compare=False)
    _apart: list[Apart] = field(default_factory=list, repr=False, compare=False)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        if form.window not in self._passes:
            self._passes[form.window] = [
                *passes_of(self.runs, form.window, value.device),
                *passes_ahead(self.blocks, value.device),
            ]
        query, key = query.to(value.dtype), key.to(value.dtype)
        output: Tensor = _OverTree.apply(query, key, value, form.sinks, self._passes[form.window], form.scale)
        return output

    def recur(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Each sequence goes through it whole and in a row of its own, so no state passes from one to the next."""
        if not self._apart:
            self._apart.append(Apart.of(self.runs, hidden.device))
        return self._apart[0].through(lambda rows: mixer(rows, None), hidden)


def attend_in_parts(query: Tensor, key: Tensor, value: Tensor, parts: Parts, form: Form) -> Tensor:
    """One pass, with no gradient."""
    output, log_totals = _forward(query.to(value.dtype), key, value, parts, form.scale)
    return _with_sinks(output, log_totals, form.sinks)[0]


def _with_sinks(output: Tensor, log_totals: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    if sinks is None:
        return output, log_totals
    return (output * (log_totals - sinks).sigmoid()[..., None]).to(output.dtype), log_totals.logaddexp(sinks.float())


class _OverTree(torch.autograd.Function):
    """A softmax over all of a query's keys is a mixture of the passes', weighted by their denominators.

    Given the mixture's output and denominator in place of its own, a pass's backward gives its share of the gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, passes: list[Pass], scale: float
    ) -> Any:
        (_, seen, parts), *later = passes
        output, log_totals = _forward(query, key[seen], value[seen], parts, scale)
        for own, seen, parts in later:
            more = _forward(query[own], key[seen], value[seen], parts, scale)
            output[own], log_totals[own] = _mix(output[own], log_totals[own], *more)
        output, log_totals = _with_sinks(output, log_totals, sinks)
        ctx.save_for_backward(query, key, value, sinks, output, log_totals)
        ctx.passes, ctx.scale = passes, scale
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        query, key, value, sinks, output, log_totals = ctx.saved_tensors
        d_query, d_key, d_value = None, *(torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for own, seen, parts in ctx.passes:
            inputs = d_output[own], query[own], key[seen], value[seen], output[own], log_totals[own]
            for_query, for_key, for_value = _backward(*inputs, parts, ctx.scale)
            d_query = for_query if d_query is None else _add(d_query, own, for_query)
            _add(d_key, seen, for_key)
            _add(d_value, seen, for_value)
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = -((sinks - log_totals).exp() * (d_output.float() * output).sum(-1)).sum(0).to(sinks.dtype)
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), d_sinks, None, None


def _add(total: Tensor, where: slice | Tensor, share: Tensor) -> Tensor:
    if isinstance(where, slice):
        total[where].add_(share)
        return total
    return total.index_add_(0, where, share.to(total.dtype))


def _plain_mix(first: Tensor, first_total: Tensor, second: Tensor, second_total: Tensor) -> tuple[Tensor, Tensor]:
    mixed = first.float().lerp(second.float(), (second_total - first_total).sigmoid()[..., None])
    return mixed.to(first.dtype), first_total.logaddexp(second_total)


def _forward_examples(like: Examples) -> list[tuple[Any, ...]]:
    """Grouped heads, fewer queries than keys, a window, and runs of one query."""
    cases = [
        Parts([70, 1, 30], [70, 9, 150], True, None, like.device),
        Parts([70, 1, 30], [70, 9, 150], True, 20, like.device),
        Parts([140, 3], [33, 65], False, None, like.device),
        Parts([1, 1], [33, 65], False, None, like.device),
    ]
    return [(like(sum(each.queries), 4, 64), *like(2, sum(each.keys), 2, 64), each, 0.2) for each in cases]


def _backward_examples(like: Examples) -> list[tuple[Any, ...]]:
    calls = []
    for *inputs, parts, scale in _forward_examples(like):
        output, log_totals = _forward.plain(*inputs, parts, scale)
        calls.append((like(*output.shape), *inputs, output, log_totals + 0.5, parts, scale))
    return calls


_forward = Leaf("attention", PLAIN.forward, _forward_examples, flash.forward, KERNEL.forward)
_backward = Leaf("attention's gradient", PLAIN.backward, _backward_examples, flash.backward, KERNEL.backward)
_mix = Leaf(
    "adding up attention's passes",
    _plain_mix,
    lambda like: [(like(99, 4, 64), like(99, 4).float(), like(99, 4, 64), like(99, 4).float())],
    cuda=fused(_plain_mix),
)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Attends,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if softcap or attention_mask is not None or any(isinstance(other, Tensor) for other in others.values()):
        raise ValueError("its attention caps, masks or shifts the scores in a way of its own")
    form = Form(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window, s_aux)
    heads, width = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)], value.shape[-1]
    if width == query.shape[-1]:
        return segments.attend(module.layer_idx, heads[0], heads[1], heads[2], form)[None], None
    # The kernels take one width, and zeros add nothing to a score.
    common = math.ceil(max(width, query.shape[-1]) / 8) * 8
    query, key, value = (pad(tensor, (0, common - tensor.shape[-1])) for tensor in heads)
    return segments.attend(module.layer_idx, query, key, value, form)[None, ..., :width], None


AttentionInterface.register(ATTENTION, _attention)
