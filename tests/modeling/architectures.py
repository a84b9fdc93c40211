"""A tiny model of each common architecture, with what sets it apart turned on."""

from tests.support.tiny import shake, tiny_model

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "layers": 3,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2}
_WINDOW_FIRST = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}

ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"num_local_experts": 12, "norm_topk_prob": True},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "gemma3_text": _WINDOW_FIRST,
    "gpt_oss": _WINDOW_FIRST | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _EXPERTS
    | _LATENT
    | {"layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    | {"num_key_value_heads": 4},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 4},
    "granitemoehybrid": _GRANITE
    | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
    | {"mamba_chunk_size": 8, "num_local_experts": 4, "shared_intermediate_size": 16},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "phi": {"tied": False},
    "phi3": {"sliding_window": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt2": {},
    "gpt_neox": {},
    "olmo2": {},
    "smollm3": {},
}
WITH_EXPERTS = ("qwen3_moe", "gpt_oss", "deepseek_v3", "granitemoe", "mixtral", "qwen3_5_moe_text")


def model_of(folder, architecture):
    return shake(tiny_model(folder, architecture, **ARCHITECTURES[architecture]))
