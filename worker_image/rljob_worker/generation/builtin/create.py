"""Sets the built-in generator up as the spec asks."""

from pathlib import Path

import torch
import torch.distributed as dist

from rljob_api.dimensions import Dimensions
from rljob_api.memory import cache_tokens, most_states, token_budget
from rljob_api.spec import RLJobSpec
from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.modeling.loading import compute_dtype, load_config, load_tokenizer
from rljob_worker.runtime.devices import gpu_bytes


def create_decoder(
    spec: RLJobSpec,
    folder: Path,
    device: torch.device,
    tensor_group: dist.ProcessGroup | None = None,
    sees_images: bool = False,
) -> Decoder:
    """`folder` has the config and the tokenizer. The decoder needs `load_weights` before its first step."""
    actor = spec.models.actor
    config, dtype = load_config(folder, actor.trust_remote_code), compute_dtype(actor.dtype, device)
    model = GenerationModel(
        config, dtype, device, tensor_group, actor.trust_remote_code, folder if sees_images else None
    )
    devices = 1 if tensor_group is None else tensor_group.size()
    sizes, memory = Dimensions.read(config.to_dict()), gpu_bytes(device)
    cached = cache_tokens(spec, sizes, dtype.itemsize, memory, devices)
    tokenizer = load_tokenizer(folder, actor.trust_remote_code)
    return Decoder(
        model, tokenizer, cached, token_budget(spec, on_gpu=device.type == "cuda"), most_states(sizes, memory)
    )
