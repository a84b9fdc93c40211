"""Llama's layer and its relatives, for float32 on a CPU: the same arithmetic in fewer passes over memory.

The projections stay the layer's own modules, so adapters and tensor parallelism work as they do without it.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rljob_worker.modeling.attention import Attends
from rljob_worker.modeling.loading import can_pack

log = logging.getLogger(__name__)

LEAN = ("llama", "mistral", "qwen2", "qwen3")


# Applies several projections to one input.
Projections = Callable[[Tensor], Sequence[Tensor]]


def _in_turn(*projections: Any) -> Projections:
    return lambda inputs: [project(inputs) for project in projections]


def make_layers_lean(model: Any, join: Callable[..., Projections] = _in_turn) -> None:
    config = model.config
    if config.model_type not in LEAN or not can_pack(config) or config.hidden_act != "silu":
        log.info("This %s model keeps transformers' own layers, which are a little slower on a CPU.", config.model_type)
        return
    model.base_model.rotary_emb.register_forward_hook(_for_rolled_halves)
    for layer in model.base_model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        to_heads, widen = join(attention.q_proj, attention.k_proj, attention.v_proj), join(mlp.gate_proj, mlp.up_proj)
        layer.forward = partial(_layer, layer, to_heads, widen, window)


def _layer(
    layer: Any,
    to_heads: Projections,
    widen: Projections,
    window: int | None,
    hidden: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    segments: Attends,
    **unused: Any,
) -> Tensor:
    attention = layer.self_attn
    by_head = (*hidden.shape[:2], -1, attention.head_dim)
    query, key, value = (heads.view(by_head) for heads in to_heads(_norm(layer.input_layernorm, hidden)))
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = _rotate(query, *position_embeddings), _rotate(key, *position_embeddings)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    attended = segments.attend(attention.layer_idx, query, key, value, attention.scaling, window)
    hidden = hidden + attention.o_proj(attended.flatten(2))
    change: Tensor = layer.mlp.down_proj(_gate(*widen(_norm(layer.post_attention_layernorm, hidden))))
    return hidden + change


def _for_rolled_halves(module: nn.Module, inputs: Any, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Rotation negates one half of each head. Doing that to the sines does it once for all layers."""
    cos, sin = (tensor[:, :, None] for tensor in angles)
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return (heads * cos).addcmul_(heads.roll(heads.shape[-1] // 2, -1), signed_sin)


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(hidden.detach(), dim=-1, keepdim=True)
    scale = length.square_().div_(hidden.shape[-1]).add_(norm.variance_epsilon).rsqrt_()
    normed: Tensor = (_Norm.apply if torch.is_grad_enabled() else _Norm.compute)(hidden, scale, norm.weight)
    return normed


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    gated: Tensor = _Gate.apply(gate, up) if torch.is_grad_enabled() else silu(gate, inplace=True).mul_(up)
    return gated


class _Norm(torch.autograd.Function):
    """`scale` is one over the root mean square of `hidden`, whose gradient includes that dependence."""

    @staticmethod
    def compute(hidden: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        return (hidden * scale).mul_(weight)

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, scale, weight)
        ctx.again, ctx.normed = _Norm.again, None
        return _Norm.compute(hidden, scale, weight)

    @staticmethod
    def again(ctx: Any) -> Any:
        if ctx.normed is None:  # several projections ask
            ctx.normed = _Norm.compute(*ctx.saved_tensors)
        return ctx.normed

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor) -> Any:
        (hidden, scale, weight), ctx.normed = ctx.saved_tensors, None
        # LayerNorm's fused kernel with a mean of zero, and then without the term that centring adds.
        d_hidden, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_normed, hidden, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return d_hidden.addcmul_((d_normed @ weight)[..., None], scale, value=1 / len(weight)), None, d_weight


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.again, ctx.opened = _Gate.again, None
        return silu(gate).mul_(up)

    @staticmethod
    def again(ctx: Any) -> Any:
        gate, up = ctx.saved_tensors
        ctx.opened = silu(gate)  # the backward pass needs it next
        return ctx.opened * up

    @staticmethod
    def backward(ctx: Any, d_gated: Tensor) -> Any:
        (gate, up), opened, ctx.opened = ctx.saved_tensors, ctx.opened, None
        d_opened = d_gated * up
        d_gate = torch.ops.aten.silu_backward.grad_input(d_opened, gate, grad_input=d_opened)
        return d_gate, (silu(gate) if opened is None else opened).mul_(d_gated)
