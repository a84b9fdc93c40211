"""A tiny random model of the same architecture, which stands in for the real one in a rehearsal."""

import json
import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from rljob_api.allocation import Layout
from rljob_api.backends import check_divisible
from rljob_api.plan import Generation
from rljob_worker.modeling.loading import explained, is_classifier, load_config, model_class

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.index.json")
_HEAD_WIDTH = 32  # the narrowest that vLLM's attention kernels take
_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers")


def write_stand_in(
    folder: Path,
    target: Path,
    field: str,
    layouts: Iterable[Layout],
    seed: int = 0,
    trust_remote_code: bool = False,
    generation: Generation | None = None,
) -> Path:
    """Makes `target` a whole model folder from `folder`'s config and tokenizer, and fit for all of the layouts."""
    config, layouts = load_config(folder, trust_remote_code), list(layouts)
    for layout in () if is_classifier(config) else layouts:
        check_divisible(field, layout, config.to_dict())  # the stand-in would hide this mistake
    if generation:
        check_divisible(field, generation.layout, config.to_dict(), served=generation.backend != "hf")
        layouts.append(generation.layout)
    tensor = math.lcm(*(layout.tensor for layout in layouts))
    heads = math.lcm(2 * tensor, *(layout.tensor * layout.context for layout in layouts))
    pipeline = math.lcm(*(layout.pipeline for layout in layouts))

    target.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        if file.is_file() and not any(file.match(pattern) for pattern in _WEIGHT_FILES):
            shutil.copyfile(file, target / file.name)
    settings = config.to_dict()
    _shrink(settings.get("text_config") or settings, config.get_text_config().attribute_map, heads, tensor, pipeline)
    (target / transformers.CONFIG_NAME).write_text(json.dumps(settings))

    with explained(folder, "architecture"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = model_class("score" if is_classifier(config) else "language").from_config(
            load_config(target, trust_remote_code), dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    model.save_pretrained(target)
    if (file := folder / "generation_config.json").exists():
        shutil.copyfile(file, target / file.name)  # it names the tokens that end a completion
    return target


def _shrink(settings: dict[str, Any], own_names: dict[str, str], heads: int, tensor: int, pipeline: int) -> None:
    """The vocabulary and the context length stay, so that the data is read as it will be in the real run."""
    layers = max(2, pipeline)
    width = heads * _HEAD_WIDTH
    sizes = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": tensor,
        "head_dim": _HEAD_WIDTH,
        "hidden_size": width,
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "hidden_dim", "ffn_dim", "n_inner"), 2 * width),
        **dict.fromkeys(("shared_expert_intermediate_size", "word_embed_proj_dim"), width),
    }
    if settings.get("kv_lora_rank"):  # latent attention gives every head its own keys, and names its widths itself
        sizes["num_key_value_heads"] = heads
        del sizes["head_dim"]
    if settings.get("first_k_dense_replace"):  # so that a layer with experts is left
        sizes["first_k_dense_replace"] = 1
    for name, size in sizes.items():
        if settings.get(own_names.get(name, name)) is not None:
            settings[own_names.get(name, name)] = size
    for name in _LAYER_LISTS:
        if settings.get(name):
            settings[name] = (list(dict.fromkeys(settings[name])) * layers)[:layers]  # each kind of layer in turn
