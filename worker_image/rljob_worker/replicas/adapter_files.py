"""Writes an actor's adapters alone, as peft loads them."""

import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from rljob_api.spec import RLJobSpec
from rljob_worker.engines.base import Engine
from rljob_worker.engines.native.sharding import own_piece
from rljob_worker.output.origin import Origin
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.collector import Collector
from rljob_worker.weights.files import ADAPTER_CONFIG
from rljob_worker.weights.pieces import Piece
from rljob_worker.weights.shards import mapped_tensors


def trained_pieces(engine: Engine) -> list[Piece]:
    """This rank's, of the adapters and of any head that is trained with them."""
    state = engine.state()
    return [own_piece(key.removeprefix("weight."), state[key], None) for key in state if key.startswith("weight.")]


def write_adapters(
    target: Path | None, pieces: list[Piece], model: Any, spec: RLJobSpec, origin: Origin, ranks: Ranks
) -> None:
    """A collective, in which only the first rank has a target. `model` is the base, and may be empty."""
    collector = Collector(lambda: iter([pieces]), getattr(torch, spec.export.dtype), ranks, remembers=False)
    with tempfile.TemporaryDirectory(dir=target) if target else nullcontext() as shards:
        collector.write_whole(Path(shards) if shards else None)
        if not (target and shards):
            return
        tensors = {name.replace(".default.", "."): tensor for name, tensor in mapped_tensors(Path(shards))}
        named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
        save_file(named, target / "adapter_model.safetensors", metadata={"format": "pt"})
    lora = spec.models.actor.lora
    assert lora
    layers = sorted(name.partition(".lora_A.")[0] for name in tensors if ".lora_A." in name)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if spec.algorithm.name == "rewardModel" else "CAUSAL_LM",
        "base_model_name_or_path": origin.base,
        "revision": origin.revision,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": layers,
        "fan_in_fan_out": isinstance(model.get_submodule(layers[0]), Conv1D),
        "modules_to_save": sorted({name.partition(".")[0] for name in tensors if ".lora_" not in name}) or None,
    }
    (target / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
