"""Where each Hugging Face tensor lies in Megatron's parameters, which fuse q, k and v, and gate and up."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

_LAYER_PARTS: dict[str, tuple[str, int | None]] = {
    "input_layernorm": ("input_layernorm", None),
    "post_attention_layernorm": ("pre_mlp_layernorm", None),
    "self_attn.q_norm": ("self_attention.q_layernorm", None),
    "self_attn.k_norm": ("self_attention.k_layernorm", None),
    "self_attn.q_proj": ("self_attention.linear_qkv", 0),
    "self_attn.k_proj": ("self_attention.linear_qkv", 0),
    "self_attn.v_proj": ("self_attention.linear_qkv", 0),
    "self_attn.o_proj": ("self_attention.linear_proj", 1),
    "mlp.gate": ("mlp.router", None),
    "mlp.gate_proj": ("mlp.linear_fc1", 0),
    "mlp.up_proj": ("mlp.linear_fc1", 0),
    "mlp.down_proj": ("mlp.linear_fc2", 1),
}
_OTHER_PARTS: dict[str, tuple[str, int | None]] = {
    "model.embed_tokens.weight": ("embedding.weight", 0),
    "model.norm.weight": ("decoder.final_layernorm.weight", None),
    "lm_head.weight": ("output.weight", 0),
    "score.weight": ("score.weight", None),
}


@dataclass(frozen=True)
class Place:
    """The parameter's rows come in `runs` equal runs, and the tensor has these `rows` of each."""

    parameter: str
    split_along: int | None  # among the tensor-parallel ranks
    runs: int = 1
    rows: slice | None = None

    def view(self, shaped_like_parameter: Tensor) -> Tensor:
        """[runs, rows, ...]"""
        return shaped_like_parameter.unflatten(0, (self.runs, -1))[:, self.rows or slice(None)]


def places_of_expert(name: str, own_expert: int, settings: Any) -> list[Place]:
    """For a weight that stacks a layer's experts: where equal runs of one expert's rows lie, on a rank that has it."""
    _, _, layer, *_, attribute = name.split(".")
    expert = f"decoder.layers.{_own_layer(layer, settings)}.mlp.experts.local_experts.{own_expert}"
    if attribute == "down_proj":
        return [Place(f"{expert}.linear_fc2.weight", 1)]
    half = settings.moe_ffn_hidden_size // settings.tensor_model_parallel_size
    return [Place(f"{expert}.linear_fc1.weight", 0, rows=rows) for rows in (slice(half), slice(half, None))]


def stacks_experts(name: str) -> bool:
    return ".mlp.experts." in name


def _own_layer(layer: str, settings: Any) -> int:
    return int(int(layer) % (settings.num_layers // settings.pipeline_model_parallel_size))


def place_of(name: str, settings: Any) -> Place:
    if name in _OTHER_PARTS:
        return Place(*_OTHER_PARTS[name])
    _, _, layer, *path, attribute = name.split(".")
    module, split_along = _LAYER_PARTS[".".join(path)]
    parameter = f"decoder.layers.{_own_layer(layer, settings)}.{module}.{attribute}"
    tensor_ranks, width = settings.tensor_model_parallel_size, settings.kv_channels
    if module.endswith("qkv"):
        queries = settings.num_attention_heads // settings.num_query_groups * width
        start, size = {"q": (0, queries), "k": (queries, width), "v": (queries + width, width)}[path[1][0]]
        return Place(parameter, split_along, settings.num_query_groups // tensor_ranks, slice(start, start + size))
    if module.endswith("fc1"):
        half = settings.ffn_hidden_size // tensor_ranks
        return Place(parameter, split_along, rows=slice(half) if path[1] == "gate_proj" else slice(half, None))
    return Place(parameter, split_along)
