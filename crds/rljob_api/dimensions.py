"""A decoder model's sizes, read from its config.json without transformers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from rljob_api.model_parts import Layer, Settings, vision_parameters

FUSED = ("llama", "mistral", "qwen2", "qwen3")

_MOST_LAYERS = 4096
_GEMMA = {"rms_norm_eps": 1e-6, "tie_word_embeddings": True, "head_dim": 256}
# What published configs leave to their class, by model type.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4},
    "llama": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 32000,
        "rms_norm_eps": 1e-6,
    },
    "phi": {"tie_word_embeddings": False},
}


def has_fused_layers(config: Mapping[str, Any]) -> bool:
    """Whether the worker computes its layers itself, which keeps less for the backward pass than transformers does."""
    return config.get("model_type") in FUSED and config.get("hidden_act", "silu") == "silu"


@dataclass(frozen=True)
class Dimensions:
    width: int
    stack: tuple[Layer, ...]
    vocabulary: int
    tied: bool
    vision_parameters: int = 0
    fused: bool = False

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self | None:
        """None for a config that does not name its sizes in the usual ways."""
        whole = Settings(config)
        named = whole.section("text_config") or whole
        text = Settings(_DEFAULTS.get(str(named.get("model_type")), {}) | named)
        layers, vocabulary = text.size("num_hidden_layers", "n_layer", "n_layers"), text.size("vocab_size")
        if not (text.width and text.heads and 0 < layers <= _MOST_LAYERS and vocabulary):
            return None
        return cls(
            width=text.width,
            stack=tuple(Layer.read(text, layer) for layer in range(layers)),
            vocabulary=vocabulary,
            tied=bool(whole.get("tie_word_embeddings", text.get("tie_word_embeddings", not text.gated))),
            vision_parameters=vision_parameters(whole, text.width),
            fused=has_fused_layers(config),
        )

    @cached_property
    def kinds(self) -> Counter[Layer]:
        """How many layers there are of each shape."""
        return Counter(self.stack)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width * (1 if self.tied else 2)

    @cached_property
    def stack_parameters(self) -> int:
        return sum(layer.parameters for layer in self.stack)

    @cached_property
    def expert_parameters(self) -> int:
        """Those of the experts that a router chooses among."""
        return sum(layer.expert_parameters for layer in self.stack)

    @property
    def parameters(self) -> int:
        return self.stack_parameters + self.embedding_parameters + self.vision_parameters

    @property
    def active_parameters(self) -> int:
        """Without the vision tower, and without the experts that a token is not sent to."""
        return self._active_in_stack + self.embedding_parameters

    @cached_property
    def chosen_parameters(self) -> int:
        """Those of the experts that one token is sent to."""
        return self._active_in_stack - (self.stack_parameters - self.expert_parameters)

    @cached_property
    def cached_per_token(self) -> int:
        """The numbers in one token's keys and values, in the built-in generator."""
        return sum(layer.mixer.cached for layer in self.stack)

    @cached_property
    def served_per_token(self) -> int:
        """Likewise in vLLM and SGLang, which keep latent attention's compressed."""
        return sum(layer.mixer.served for layer in self.stack)

    @cached_property
    def state_per_sequence(self) -> int:
        """The numbers that recurrent layers hold for a running sequence, however long it is."""
        return sum(layer.mixer.state for layer in self.stack)

    def adapter_parameters(self, rank: int) -> int:
        """With an adapter on every linear layer."""
        return rank * sum(count * sum(sides) for layer, count in self.kinds.items() for sides in layer.matrices)

    def operations(self, tokens: int, pairs: int, predictions: int) -> int:
        """In a forward pass with this many pairs of a query and a key that it sees, and rows of logits."""
        attention = pairs * sum(count * layer.mixer.products for layer, count in self.kinds.items())
        return 2 * (tokens * self._active_in_stack + attention + predictions * self.vocabulary * self.width)

    @cached_property
    def _active_in_stack(self) -> int:
        return sum(layer.active_parameters for layer in self.stack)
