"""The sizes in published models' config.json files. What they leave to their class's defaults is left out here too."""


def _decoder(kind, width, layers, heads, key_heads, inner, vocabulary, tied=False, **more):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "tie_word_embeddings": tied}
    return {"model_type": kind, "rms_norm_eps": 1e-5, **sizes, **more}


def _tower(width, layers, heads, inner, image, patch, **more):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner}
    return {"num_attention_heads": heads, "image_size": image, "patch_size": patch, **sizes, **more}


def _qwen3_5(kind, width, *sizes, **more):
    linear = {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    linear |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4}
    tower = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": width}
    tower |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304}
    text = _decoder(f"{kind}_text", width, *sizes, 248320, head_dim=256, **linear, **more)
    return {"model_type": kind, "text_config": text, "vision_config": tower, "tie_word_embeddings": False}


_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_MAMBA = {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4}

PUBLISHED = {
    "Llama-3.1-8B": _decoder("llama", 4096, 32, 32, 8, 14336, 128256),
    "Qwen2.5-0.5B": _decoder("qwen2", 896, 24, 14, 2, 4864, 151936, tied=True),
    "Qwen3-32B": _decoder("qwen3", 5120, 64, 64, 8, 25600, 151936, head_dim=128),
    "Qwen1.5-MoE-A2.7B": _decoder("qwen2_moe", 2048, 24, 16, 16, 5632, 151936, num_experts=60, num_experts_per_tok=4)
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    "Qwen3-30B-A3B": _decoder("qwen3_moe", 2048, 48, 32, 4, 6144, 151936, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Qwen3.5-9B": _qwen3_5("qwen3_5", 4096, 32, 16, 4, 12288),
    "Qwen3.5-35B-A3B": _qwen3_5(
        *("qwen3_5_moe", 2048, 40, 16, 2, None),
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gemma-3-4b": {
        "model_type": "gemma3",
        "text_config": {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 34,
        },
        "vision_config": _tower(1152, 27, 16, 4304, 896, 14, vision_use_head=False),
    },
    "gpt-oss-20b": _decoder("gpt_oss", 2880, 24, 64, 8, 2880, 201088, head_dim=64)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "DeepSeek-V3": _decoder("deepseek_v3", 7168, 61, 128, 128, 18432, 129280, q_lora_rank=1536, **_LATENT)
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 2048, "first_k_dense_replace": 3},
    "Moonlight-16B-A3B": _decoder("deepseek_v3", 2048, 27, 16, 16, 11264, 163840, q_lora_rank=None, **_LATENT)
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
    | {"moe_intermediate_size": 1408, "first_k_dense_replace": 1},
    "granite-3.1-8b": _decoder("granite", 4096, 40, 32, 8, 12800, 49155, tied=True),
    "granite-3.1-1b-a400m": _decoder("granitemoe", 1024, 24, 16, 8, 512, 49155, tied=True)
    | {"num_local_experts": 32, "num_experts_per_tok": 8},
    "granite-4.0-h-tiny": _decoder("granitemoehybrid", 1536, 40, 12, 4, 512, 100352, True, mamba_expand=2, **_MAMBA)
    | {"num_local_experts": 64, "num_experts_per_tok": 6, "shared_intermediate_size": 1024}
    | {"layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)]},
    "Mistral-7B": _decoder("mistral", 4096, 32, 32, 8, 14336, 32768),
    "Mixtral-8x7B": _decoder("mixtral", 4096, 32, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2),
    "phi-2": {"model_type": "phi", "hidden_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"intermediate_size": 10240, "vocab_size": 51200, "tie_word_embeddings": False},
    "phi-4": _decoder("phi3", 5120, 40, 40, 10, 17920, 100352),
    "SmolVLM-256M": {
        "model_type": "idefics3",
        "scale_factor": 4,
        "tie_word_embeddings": False,
        "text_config": _decoder("llama", 576, 30, 9, 3, 1536, 49280),
        "vision_config": _tower(768, 12, 12, 3072, 512, 16),
        "pad_token_id": None,
    },
}
