"""The trainer's experts on a CPU, one at a time, so that an expert's rows stay in the cache between its products.

Of all that is as many times the tokens as each has choices, only the gate's input is ever whole, or kept.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rljob_worker.modeling.adapting import expert_blocks_in
from rljob_worker.modeling.cpu.products import input_gradient, suits_onednn, unrepeated_product, weight_gradient


def take_experts_in_turn(model: nn.Module) -> None:
    for block in expert_blocks_in(model):
        experts = block.experts
        if experts.has_gate and not (experts.has_bias or experts.is_transposed or experts.has_post_expert_norm):
            experts.forward = partial(_forward, experts, experts.forward)


def _forward(experts: Any, plain: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    widening, narrowing = experts.gate_up_proj, experts.down_proj
    if not (suits_onednn(hidden) and suits_onednn(widening)) or torch.is_autocast_enabled("cpu"):
        return plain(hidden, chosen, weights)
    by_expert, order = chosen.flatten().sort(stable=True)
    tokens, shares = order // chosen.shape[1], weights.flatten().index_select(0, order)[:, None]
    counts = by_expert.bincount().tolist()
    outputs: Tensor = _InTurn.apply(hidden, shares, widening, narrowing, tokens, counts, experts._apply_gate)
    return outputs


def _runs(counts: list[int]) -> Iterator[tuple[int, slice]]:
    start = 0
    for expert, count in enumerate(counts):
        if count:
            yield expert, slice(start, start := start + count)


class _InTurn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        shares: Tensor,
        widening: Tensor,
        narrowing: Tensor,
        tokens: Tensor,
        counts: list[int],
        gate: Callable[[Tensor], Tensor],
    ) -> Tensor:
        outputs, wide = torch.zeros_like(hidden), []
        for expert, run in _runs(counts):
            wide.append(unrepeated_product(hidden.index_select(0, tokens[run]), widening[expert]))
            outputs.index_add_(0, tokens[run], unrepeated_product(gate(wide[-1]) * shares[run], narrowing[expert]))
        ctx.save_for_backward(hidden if ctx.needs_input_grad[2] else None, shares, widening, narrowing, tokens, *wide)
        ctx.counts, ctx.gate = counts, gate
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> Any:
        hidden, shares, widening, narrowing, tokens, *wide = ctx.saved_tensors
        d_hidden, d_shares = torch.zeros_like(d_outputs), torch.empty_like(shares)
        d_widening = torch.zeros_like(widening) if ctx.needs_input_grad[2] else None
        d_narrowing = torch.zeros_like(narrowing) if ctx.needs_input_grad[3] else None
        for (expert, run), kept in zip(_runs(ctx.counts), wide, strict=True):
            d_rows = d_outputs.index_select(0, tokens[run])
            with torch.enable_grad():
                leaves = kept.detach().requires_grad_(), shares[run].detach().requires_grad_()
                inner = ctx.gate(leaves[0]) * leaves[1]
            d_wide, d_shares[run] = torch.autograd.grad(inner, leaves, input_gradient(d_rows, narrowing[expert]))
            d_hidden.index_add_(0, tokens[run], input_gradient(d_wide, widening[expert]))
            if d_widening is not None:
                weight_gradient(d_wide, hidden.index_select(0, tokens[run]), out=d_widening[expert])
            if d_narrowing is not None:
                weight_gradient(d_rows, inner.detach(), out=d_narrowing[expert])
        return d_hidden, d_shares, d_widening, d_narrowing, None, None, None
