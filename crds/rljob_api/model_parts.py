"""The parts of a model by their sizes, as a config.json names them. Biases and norms are too small to count."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

Matrices = tuple[tuple[int, int], ...]  # each one's inputs and outputs

# Their queries come with a gate of the same width.
_GATED_ATTENTION = ("qwen3_5", "qwen3_next")
_RECURRENT = ("linear_attention", "mamba")
_HEAD_ALIGNMENT = 8
_KEPT_BY_RECURRENCE = 44  # for each of a token's values: transformers works in chunks, and in float32


class Settings(dict[str, Any]):
    def size(self, *names: str) -> int:
        """The first of these that is set, or 0."""
        return next((self[name] for name in names if isinstance(self.get(name), int) and self[name] > 0), 0)

    def listed(self, name: str) -> list[Any]:
        found = self.get(name)
        return found if isinstance(found, list) else []

    def section(self, name: str) -> "Settings":
        found = self.get(name)
        return Settings(found if isinstance(found, Mapping) else {})

    @property
    def width(self) -> int:
        return self.size("hidden_size", "n_embd", "dim")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head", "n_heads")

    @property
    def gated(self) -> bool:
        """The Llama family, as opposed to GPT-2's and BERT's."""
        return "rms_norm_eps" in self


def count(matrices: Matrices) -> int:
    return sum(inputs * outputs for inputs, outputs in matrices)


@dataclass(frozen=True)
class Mixer:
    """Where a layer's tokens meet: attention, or a recurrence. All but `matrices` count numbers."""

    matrices: Matrices
    kept: int  # for each token, until the backward pass
    products: int = 0  # for each pair of a query and a key
    cached: int = 0  # for each token, by the built-in generator
    served: int = 0  # likewise, by vLLM and SGLang
    state: int = 0  # for each running sequence

    @classmethod
    def read(cls, text: Settings, layer: int) -> Self:
        recurs = _is_recurrent(text, layer)
        if recurs and text.size("linear_num_value_heads"):
            return cls._delta_rule(text)
        if recurs and text.size("mamba_n_heads"):
            return cls._mamba(text)
        return cls._latent_attention(text) if text.size("kv_lora_rank") else cls._attention(text)

    @classmethod
    def _attention(cls, text: Settings) -> Self:
        width, head = text.width, text.size("head_dim") or text.width // text.heads
        queries, keys = text.heads * head, (text.size("num_key_value_heads") or text.heads) * head
        gates = queries if str(text.get("model_type")).startswith(_GATED_ATTENTION) else 0
        matrices = (width, queries + gates), (width, keys), (width, keys), (queries, width)
        return cls(matrices, 2 * (queries + gates) + 3 * keys, 2 * queries, cached=2 * keys, served=2 * keys)

    @classmethod
    def _latent_attention(cls, text: Settings) -> Self:
        width, heads, latent, low = text.width, text.heads, text.size("kv_lora_rank"), text.size("q_lora_rank")
        rotated, plain, value = (text.size(f"{part}_head_dim") for part in ("qk_rope", "qk_nope", "v"))
        key = rotated + plain
        queries = ((width, low), (low, heads * key)) if low else ((width, heads * key),)
        matrices = *queries, (width, latent + rotated), (latent, heads * (plain + value)), (heads * value, width)
        expanded = heads * -(-max(key, value) // _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT
        return cls(matrices, 5 * expanded, heads * (key + value), cached=2 * expanded, served=latent + rotated)

    @classmethod
    def _delta_rule(cls, text: Settings) -> Self:
        width, heads, key = text.width, text.size("linear_num_value_heads"), text.size("linear_key_head_dim")
        values = heads * text.size("linear_value_head_dim")
        convolved = 2 * key * text.size("linear_num_key_heads") + values
        matrices = (width, convolved), (width, values), (width, heads), (width, heads), (values, width)
        state = key * values + convolved * text.size("linear_conv_kernel_dim")
        return cls(matrices, _KEPT_BY_RECURRENCE * values, state=state)

    @classmethod
    def _mamba(cls, text: Settings) -> Self:
        width, key = text.width, text.size("mamba_d_state")
        values = text.size("mamba_d_ssm") or width * text.size("mamba_expand")
        convolved = 2 * key * text.size("mamba_n_groups") + values
        matrices = (width, convolved + values + text.size("mamba_n_heads")), (values, width)
        return cls(matrices, _KEPT_BY_RECURRENCE * values, state=key * values + convolved * text.size("mamba_d_conv"))


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    width: int
    gated: bool
    feed_forward: int  # the width of the part that every token passes: the only one, or the shared experts
    experts: int = 0
    choices: int = 0  # of experts, for each token
    expert_width: int = 0

    @classmethod
    def read(cls, text: Settings, layer: int) -> Self:
        mixer, width = Mixer.read(text, layer), text.width
        dense = text.size("intermediate_size", "n_inner", "hidden_dim") or 4 * width
        experts = text.size("num_experts", "num_local_experts", "n_routed_experts")
        if not experts or not _has_experts(text, layer):
            is_only_shared = not experts and text.size("shared_intermediate_size")
            return cls(mixer, width, text.gated, is_only_shared or dense)
        each = text.size("moe_intermediate_size") or dense
        shared = text.size("shared_expert_intermediate_size", "shared_intermediate_size")
        shared = shared or each * text.size("n_shared_experts")
        return cls(mixer, width, text.gated, shared, experts, text.size("num_experts_per_tok") or 1, each)

    @property
    def matrices(self) -> Matrices:
        """Its linear layers, which leaves out the router and the experts."""
        return (*self.mixer.matrices, *self._feed_forward(self.feed_forward))

    @property
    def expert_parameters(self) -> int:
        return self.experts * count(self._feed_forward(self.expert_width))

    @property
    def parameters(self) -> int:
        return count(self.matrices) + self.experts * self.width + self.expert_parameters

    @property
    def active_parameters(self) -> int:
        return self.parameters - (self.experts - self.choices) * count(self._feed_forward(self.expert_width))

    def _feed_forward(self, inner: int) -> Matrices:
        return ((self.width, inner),) * (2 if self.gated else 1) + ((inner, self.width),) if inner else ()


def vision_parameters(config: Settings, text_width: int) -> int:
    """Those of the vision tower and of its projector, or 0."""
    tower = config.section("vision_config")
    width = tower.size("embed_dim", "hidden_size")
    inner = tower.size("intermediate_size") or 4 * width
    layer = 4 * width * width + (3 if tower.get("hidden_act") == "silu" else 2) * width * inner
    patch = tower.size("patch_size") or 1
    positions = tower.size("num_position_embeddings") or (tower.size("image_size") // patch) ** 2
    embeddings = (3 * patch * patch * (tower.size("temporal_patch_size") or 1) + positions) * width
    if merged := width * tower.size("spatial_merge_size") ** 2:
        projector = merged * (merged + text_width) * (1 + len(tower.listed("deepstack_visual_indexes")))
    else:
        projector = width * (config.size("scale_factor") or 1) ** 2 * text_width
    return tower.size("depth", "num_hidden_layers") * layer + embeddings + projector


def _is_recurrent(text: Settings, layer: int) -> bool:
    if kinds := text.listed("layer_types"):
        return kinds[layer % len(kinds)] in _RECURRENT
    every = text.size("full_attention_interval")
    return every > 0 and (layer + 1) % every > 0


def _has_experts(text: Settings, layer: int) -> bool:
    if kinds := text.listed("mlp_layer_types"):
        return bool(kinds[layer % len(kinds)] != "dense")
    is_dense = layer < text.size("first_k_dense_replace", "num_dense_layers") or layer in text.listed("mlp_only_layers")
    return not is_dense and (layer + 1) % (text.size("decoder_sparse_step") or 1) == 0
