"""Llama and Qwen from Megatron Core's layers, with our attention and heads."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.engines.grid import Grid
from rljob_worker.modeling.attention import Form, Segments
from rljob_worker.modeling.head import sharded_language_outputs
from rljob_worker.modeling.outputs import Outputs, Wants
from rljob_worker.modeling.packing import Pack
from rljob_worker.modeling.paths import Run


class PackedModel(MegatronModule):
    """One pipeline stage. The vocabulary is split along m, and padded so that it divides."""

    def __init__(self, settings: Any, config: EngineConfig, blueprint: Blueprint, grid: Grid) -> None:
        super().__init__(settings)
        self._head, self._temperature, self._grid = config.head, config.temperature, grid
        original, self._original_config = blueprint.model, blueprint.model_config
        self.model_type = ModelType.encoder_or_decoder
        self.pre_process, self.post_process = grid.is_first_stage, grid.is_last_stage
        self.share_embeddings_and_output_weights = len(set(blueprint.aliases.values())) < len(blueprint.aliases)
        self._rows = -(-self._original_config.vocab_size // grid.layout.tensor)
        self._padding_token = original.get_input_embeddings().padding_idx
        self.rotary = original.base_model.rotary_emb

        tied = self.share_embeddings_and_output_weights
        if self.pre_process or (self.post_process and tied):
            self.embedding = self._vocabulary()
            # Megatron adds up the two stages' gradients, and counts only the first's in the norm.
            self.embedding.weight.shared_embedding = tied and grid.layout.pipeline > 1
            self.embedding.weight.shared = not self.pre_process
        count = settings.num_layers // grid.layout.pipeline
        layers = [_layer_spec(settings, grid.index("pipeline") * count + layer) for layer in range(count)]
        self.decoder = TransformerBlock(
            settings,
            TransformerBlockSubmodules(layers, RMSNorm),
            pre_process=self.pre_process,
            post_process=self.post_process,
        )
        if self.post_process and self._head != "language":
            labels = self._original_config.num_labels
            self.score = nn.Linear(settings.hidden_size, labels, bias=False, dtype=settings.params_dtype)
        elif self.post_process and not tied:
            self.output = self._vocabulary()

    def _vocabulary(self) -> Any:
        rows = self._rows * self._grid.layout.tensor
        table = tensor_parallel.VocabParallelEmbedding(
            rows, self.config.hidden_size, init_method=None, config=self.config
        )
        table.weight.data.zero_()
        return table

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.embedding.weight

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(received[0])

    def forward(self, inputs: Pack) -> Tensor:
        """Hidden states as Megatron has them: [tokens, 1, width], and only this rank's under sequence parallelism."""
        assert inputs.segments is not None
        extra = -inputs.tokens.shape[1] % self._grid.layout.tensor if self.config.sequence_parallel else 0
        tokens, positions = pad(inputs.tokens, (0, extra)).T, pad(inputs.positions, (0, extra))
        segments = Segments((*inputs.segments.runs, Run(extra))) if extra else inputs.segments
        hidden = None
        if self.pre_process:
            hidden = self.embedding(tokens)
            if self._padding_token is not None:  # whose embedding transformers does not train
                hidden = torch.where((tokens == self._padding_token)[..., None], hidden.detach(), hidden)
            if self.config.sequence_parallel:
                hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden).clone()
        cos, sin = self.rotary(tokens.new_empty(0, dtype=self.config.params_dtype), positions)
        return self.decoder(hidden, _Context(segments, cos, sin, self._original_config))

    def read(self, hidden: Tensor, inputs: Pack, wants: Wants) -> Outputs:
        is_split = self._head == "language"
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=is_split)
        elif is_split:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        states = hidden[:, 0].index_select(0, inputs.reads)
        if not is_split:
            return Outputs.of_head(self._head, self.score(states))
        weight = (self.embedding if self.share_embeddings_and_output_weights else self.output).weight
        real_rows = self._original_config.vocab_size - self._rows * self._grid.index("tensor")
        shard = weight if real_rows >= self._rows else weight[:real_rows]
        return sharded_language_outputs(
            states, shard, inputs.targets, self._temperature, wants, self._rows, self._gather
        )

    def _gather(self, own: Tensor) -> Tensor:
        parts = self._grid.gather(own.detach(), "tensor")
        parts[self._grid.index("tensor")] = own
        return torch.stack(parts)


class RMSNorm(nn.Module):
    """Megatron's own needs Transformer Engine for sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self._eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return self.weight * rms_norm(hidden.float(), self.weight.shape, eps=self._eps).to(hidden.dtype)


@dataclass(frozen=True)
class _Context:
    """Travels through Megatron's layers in the place of the attention mask."""

    segments: Segments
    cos: Tensor
    sin: Tensor
    original_config: Any


class _Attention(nn.Module):
    def __init__(self, layer_number: int, **unused: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1

    def forward(self, query: Tensor, key: Tensor, value: Tensor, context: _Context, **unused: Any) -> Tensor:
        query, key, value = (tensor.squeeze(1) for tensor in (query, key, value))
        query, key = apply_rotary_pos_emb(query, key, context.cos[0], context.sin[0])
        window = _window(context.original_config, self._layer)
        attended = context.segments.attend(self._layer, query, key, value, Form(query.shape[-1] ** -0.5, window))
        return attended.flatten(1)[:, None]


def _window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    slides = kinds[layer] == "sliding_attention" if kinds else config.model_type == "qwen3_moe"
    return config.sliding_window if slides else None


def _layer_spec(settings: Any, layer: int) -> Any:
    experts = settings.num_moe_experts if settings.num_moe_experts and settings.moe_layer_freq[layer] else None
    spec = get_gpt_layer_local_spec(experts, normalization="RMSNorm")
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    attention = spec.submodules.self_attention.submodules
    attention.core_attention = _Attention
    if settings.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return spec
