"""Sets the built-in generator up as the spec asks."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rljob_api.spec import RLJobSpec
from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.modeling.loading import compute_dtype, load_config, load_tokenizer
from rljob_worker.modeling.splitting import token_budget

_CPU_CACHE_BYTES = 2 << 30
_GPU_CACHE_SHARE = 0.25


def create_decoder(
    spec: RLJobSpec, folder: Path, device: torch.device, tensor_group: dist.ProcessGroup | None = None
) -> Decoder:
    """`folder` has the config and the tokenizer. The decoder needs `load_weights` before its first step."""
    actor = spec.models.actor
    config, dtype = load_config(folder, actor.trust_remote_code), compute_dtype(actor.dtype, device)
    model = GenerationModel(config, dtype, device, tensor_group, actor.trust_remote_code)
    devices = 1 if tensor_group is None else tensor_group.size()
    cache_tokens = spec.generation.max_cache_tokens or devices * _cache_bytes(device) // _token_bytes(config, dtype)
    return Decoder(model, load_tokenizer(folder, actor.trust_remote_code), cache_tokens, token_budget(spec, device))


def _cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_CACHE_BYTES
    return int(torch.cuda.get_device_properties(device).total_memory * _GPU_CACHE_SHARE)


def _token_bytes(config: Any, dtype: torch.dtype) -> int:
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * key_heads * width * dtype.itemsize)
