"""Megatron's three configurations, and its process groups."""

import dataclasses
import re
from functools import cache
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

from rljob_api.allocation import Layout
from rljob_api.backends import MEGATRON_ARCHITECTURES, zero_stage
from rljob_api.errors import ManifestError, UserError, suggest
from rljob_api.spec.models import ModelSpec
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.modeling.loading import can_pack
from rljob_worker.modeling.longrope import switch_of

_GLOBAL_NAME = re.compile(r"_[A-Z_]+")


def _globals() -> dict[str, Any]:
    return {name: value for name, value in vars(parallel_state).items() if _GLOBAL_NAME.fullmatch(name)}


@cache
def _group_of(ranks: tuple[int, ...]) -> Any:
    return torch.distributed.new_group(list(ranks))


_UNSET = _globals()
# Megatron would make some twenty groups a layout, each with its own threads, out of a handful of sets of ranks.
parallel_state.create_group = lambda ranks, **unused: _group_of(tuple(ranks))
# Its router asks whether this is None, but without Transformer Engine it is not defined at all.
vars(moe_utils).setdefault("te_general_gemm", None)


def activate(layout: Layout) -> None:
    """Megatron keeps one layout in globals, and an actor and a critic may have two."""
    vars(parallel_state).update(_globals_of(layout))


@cache
def _globals_of(layout: Layout) -> dict[str, Any]:
    vars(parallel_state).update(_UNSET)
    parallel_state.initialize_model_parallel(
        layout.tensor, layout.pipeline, expert_model_parallel_size=layout.expert, create_gloo_process_groups=False
    )
    return _globals()


def check_supported(blueprint: Blueprint) -> None:
    config, problem = blueprint.model_config, None
    if config.model_type not in MEGATRON_ARCHITECTURES:
        problem = f"runs {', '.join(MEGATRON_ARCHITECTURES)} models, and this is {config.model_type}"
    elif not can_pack(config) or switch_of(config):
        problem = "runs neither remote code nor rotary embeddings that scale with the length"
    elif config.hidden_act != "silu" or getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        problem = "runs only models with SiLU, and without attention_bias and mlp_bias"
    else:
        try:
            torch.cuda.current_device()
        except (AssertionError, RuntimeError):
            problem = "needs NVIDIA GPUs"
    if problem:
        raise UserError(f"{blueprint.field}.backend: megatron {problem}. Use fsdp.", "InvalidModel")


def _expert_settings(config: Any, layout: Layout) -> dict[str, Any]:
    """Routing as transformers does it: no token is dropped, and no loss is added."""
    if config.model_type != "qwen3_moe":
        return {}
    layers = range(config.num_hidden_layers)
    return {
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_layer_freq": [
            int(layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0)
            for layer in layers
        ],
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
        "moe_router_score_function": "softmax",
        "moe_router_load_balancing_type": "none",
        "moe_aux_loss_coeff": 0.0,
        "moe_z_loss_coeff": None,
        "moe_expert_capacity_factor": None,
        "moe_grouped_gemm": False,
        "expert_model_parallel_size": layout.expert,
        "expert_tensor_parallel_size": layout.tensor,
        "sequence_parallel": layout.tensor > 1,  # without which Megatron refuses experts with m
    }


class Settings:
    """The manifest's values, under the options of the same name in backendOptions."""

    def __init__(self, blueprint: Blueprint, spec: ModelSpec, layout: Layout, dtype: torch.dtype) -> None:
        self._field, self._options = f"{blueprint.field}.backendOptions", spec.backend_options
        config, adam = blueprint.model_config, spec.optimizer
        precision = {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
        partitioned = {"use_distributed_optimizer": zero_stage("megatron", layout, spec.backend_options) == 1}
        self.transformer = self._make(
            "transformer",
            TransformerConfig,
            {"sequence_parallel": layout.tensor > 1},
            **precision,
            **_expert_settings(config, layout),
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads,
            kv_channels=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            normalization="RMSNorm",
            layernorm_epsilon=config.rms_norm_eps,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            add_qkv_bias=config.model_type == "qwen2",
            qk_layernorm=config.model_type in ("qwen3", "qwen3_moe"),
            hidden_dropout=0.0,
            attention_dropout=0.0,
            perform_initialization=False,
            tensor_model_parallel_size=layout.tensor,
            pipeline_model_parallel_size=layout.pipeline,
            virtual_pipeline_model_parallel_size=None,
            context_parallel_size=1,
            pipeline_dtype=dtype,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",  # Megatron's default refuses variable lengths, experts or not
            calculate_per_token_loss=False,
            recompute_granularity=None,
            finalize_model_grads_func=finalize_model_grads,
        )
        self.ddp = self._make(
            "ddp",
            DistributedDataParallelConfig,
            {"grad_reduce_in_fp32": True},
            **partitioned,
            overlap_param_gather=False,
        )
        self.optimizer = self._make(
            "optimizer",
            OptimizerConfig,
            {},
            **precision | partitioned,
            optimizer="adam",
            lr=adam.learning_rate,
            weight_decay=adam.weight_decay,
            adam_beta1=adam.beta1,
            adam_beta2=adam.beta2,
            adam_eps=adam.epsilon,
            clip_grad=0.0,  # the engine unscales and clips in one pass
            loss_scale=1.0 if dtype == torch.float16 else None,
            optimizer_cpu_offload=False,
            use_precision_aware_optimizer=False,
        )

    def _make(self, section: str, kind: Any, defaults: dict[str, Any], **fixed: Any) -> Any:
        given, known = self._options.get(section, {}), [field.name for field in dataclasses.fields(kind)]
        for name in given:
            if name in fixed:
                raise ManifestError(f"{self._field}.{section}.{name}: RLJob sets it. Remove it.")
            if name not in known:
                raise ManifestError(
                    f"{self._field}.{section}.{name}: Megatron has no such option. {suggest(name, known)}"
                )
        try:
            return kind(**defaults | given | fixed)
        except (AssertionError, ValueError, TypeError) as error:
            raise ManifestError(f"{self._field}.{section}: Megatron refuses them. {error}") from None
