"""A decoder model's sizes, read from its config.json without transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

FUSED = ("llama", "mistral", "qwen2", "qwen3")


def has_fused_layers(config: Mapping[str, Any]) -> bool:
    """Whether the worker computes its layers itself, which keeps less for the backward pass than transformers does."""
    return config.get("model_type") in FUSED and config.get("hidden_act", "silu") == "silu"


@dataclass(frozen=True)
class Dimensions:
    width: int
    layers: int
    query_width: int
    key_width: int
    feed_forward: int
    gated: bool
    experts: int
    vocabulary: int
    tied: bool
    experts_per_token: int = 1
    fused: bool = False

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self | None:
        """None for a config that does not name its sizes in the usual ways."""
        text = config.get("text_config") or config

        def size(*names: str) -> int:
            return next((text[name] for name in names if isinstance(text.get(name), int) and text[name] > 0), 0)

        width, heads = size("hidden_size", "n_embd", "dim"), size("num_attention_heads", "n_head", "n_heads")
        layers, vocabulary = size("num_hidden_layers", "n_layer", "n_layers"), size("vocab_size")
        if not (width and heads and layers and vocabulary):
            return None
        head_width = size("head_dim") or width // heads
        gated = "rms_norm_eps" in text  # the Llama family, as opposed to GPT-2's and BERT's
        return cls(
            width=width,
            layers=layers,
            query_width=heads * head_width,
            key_width=(size("num_key_value_heads") or heads) * head_width,
            feed_forward=size("moe_intermediate_size", "intermediate_size", "n_inner", "hidden_dim") or 4 * width,
            gated=gated,
            experts=size("num_experts", "num_local_experts") or 1,
            vocabulary=vocabulary,
            tied=bool(text.get("tie_word_embeddings", not gated)),
            experts_per_token=size("num_experts_per_tok") or 1,
            fused=has_fused_layers(config),
        )

    @property
    def layer_parameters(self) -> int:
        return self._layer_with(self.experts)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + self.embedding_parameters

    @property
    def cached_per_token(self) -> int:
        """The numbers in one token's keys and values."""
        return 2 * self.layers * self.key_width

    def operations(self, tokens: int, pairs: int, predictions: int) -> int:
        """In a forward pass with this many pairs of a query and a key that it sees, and rows of logits."""
        layer = tokens * self._layer_with(self.experts_per_token) + 2 * pairs * self.query_width
        return 2 * (self.layers * layer + predictions * self.vocabulary * self.width)

    def _layer_with(self, experts: int) -> int:
        attention = 2 * self.width * (self.query_width + self.key_width)
        return attention + (3 if self.gated else 2) * self.width * self.feed_forward * experts
