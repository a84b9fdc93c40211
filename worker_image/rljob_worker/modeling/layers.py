"""Llama's layer and its relatives: the same arithmetic as transformers', in fewer passes over memory.

The projections and norms stay the layer's own modules, so adapters and sharding work as they do without it.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rljob_api.dimensions import has_fused_layers
from rljob_worker.modeling.attention import Attends, Form
from rljob_worker.modeling.elementwise import gate, normalize, rotate
from rljob_worker.modeling.loading import can_pack

log = logging.getLogger(__name__)

# Applies several projections to one input.
Projections = Callable[[Tensor], Sequence[Tensor]]


def _in_turn(block: nn.Module, *names: str) -> Projections:
    """They are looked up in each call, since a backend may yet swap in layers of its own."""
    return lambda inputs: [getattr(block, name)(inputs) for name in names]


def fuse_layers(model: Any, join: Callable[..., Projections] = _in_turn) -> None:
    config = model.config
    if not has_fused_layers(config.to_dict()) or not can_pack(config):
        log.info("This %s model keeps transformers' own layers, which are a little slower.", config.model_type)
        return
    model.base_model.rotary_emb.register_forward_hook(_for_rolled_halves)
    for layer in model.base_model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for norm in layer.modules():
            if isinstance(norm, type(layer.input_layernorm)):
                norm.forward = partial(_norm, norm)
        window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        to_heads, widen = join(attention, "q_proj", "k_proj", "v_proj"), join(mlp, "gate_proj", "up_proj")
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
    attention, hidden = layer.self_attn, hidden.squeeze(0)
    by_head = (len(hidden), -1, attention.head_dim)
    query, key, value = (heads.view(by_head) for heads in to_heads(layer.input_layernorm(hidden)))
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = rotate(query, *position_embeddings), rotate(key, *position_embeddings)
    attended = segments.attend(attention.layer_idx, query, key, value, Form(attention.scaling, window))
    hidden = hidden + attention.o_proj(attended.flatten(1))
    change: Tensor = layer.mlp.down_proj(gate(*widen(layer.post_attention_layernorm(hidden))))
    return hidden[None] + change


def _norm(norm: Any, hidden: Tensor) -> Tensor:
    return normalize(hidden, norm.weight, norm.variance_epsilon)


def _for_rolled_halves(module: nn.Module, inputs: Any, angles: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Rotation negates one half of each head. Doing that to the sines does it once for all layers."""
    cos, sin = (tensor[0, :, None] for tensor in angles)
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)
