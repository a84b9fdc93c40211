"""The part of `rljob plan` that needs the models' sizes: their weights, and the memory and disk that they take."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.model_files import find_config, read_config
from rljob_api import memory as estimates
from rljob_api.auto.search import Option, find_options
from rljob_api.dimensions import Dimensions
from rljob_api.errors import ManifestError, suggest
from rljob_api.hardware import GIB, GPUS, Hardware, cpu, find_gpu
from rljob_api.manifest import Manifest
from rljob_api.plan import Plan, make_plan
from rljob_api.spec import RLJobSpec

_FIXES = {
    "trainer": "Add devices, set activationCheckpointing or lora, or lower maxTokensPerMicroBatch if it is set. "
    "A sequence of data.maxTokens and sampling.maxNewTokens runs in one pass, which only the "
    "layout's c splits. On a CPU, a model's dtype: bfloat16 halves its weights.",
    "generation": "Raise the servers' m. Only vLLM and SGLang split experts by it.",
}


@dataclass(frozen=True)
class Sizing:
    """In bytes."""

    models: dict[str, Dimensions]  # by replica
    parts: dict[str, dict[str, int]]  # for one device of each role, by what they are spent on
    host: dict[str, int]  # for one pod of each role
    cache_room: int | None  # on one GPU
    cache_room_tokens: int | None  # in one generator
    micro_batch_tokens: int
    staging: int
    checkpoint: int
    warnings: list[str]

    @property
    def memory(self) -> dict[str, int]:
        return {role: sum(parts.values()) for role, parts in self.parts.items()}


def find_hardware(spec: RLJobSpec, gpu: str | None, gib: float | None) -> Hardware:
    """The GPU that is named, or that the job's profile has in its name, or else an H100. A CPU is this machine's."""
    if gpu and not find_gpu(gpu):
        raise ManifestError(f"--gpu: `{gpu}` is not known. {suggest(gpu.upper(), [each.name for each in GPUS])}")
    hardware = find_gpu(gpu or spec.trainer.profile or spec.profile or "") or find_gpu("H100")
    assert hardware
    if spec.accelerator == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        hardware = cpu(cores or 1, hardware.memory)
    return hardware.with_memory(int(gib * GIB)) if gib else hardware


def search_allocations(
    manifest: Manifest, spec: RLJobSpec, config_file: Path | None, hardware: Hardware
) -> list[Option]:
    """For `allocation: auto`, the quickest first. Empty unless every model's config is at hand."""
    configs = _find_configs(manifest, make_plan(spec), config_file)
    return find_options(spec, configs, hardware) if all(configs.values()) else []


def _find_configs(manifest: Manifest, plan: Plan, config_file: Path | None) -> dict[str, dict[str, Any]]:
    given = read_config(config_file) if config_file else None
    if config_file and not Dimensions.read(given or {}):
        raise ManifestError(f"--model-config: {config_file} is not a model's config.json with its sizes.")
    return {replica.name: find_config(manifest, replica.model) or given or {} for replica in plan.replicas}


def find_sizing(manifest: Manifest, spec: RLJobSpec, plan: Plan, config_file: Path | None, gib: float) -> Sizing | None:
    """None unless every model's config is at hand. `config_file` stands in for those that are not."""
    sizes = {}
    for name, config in _find_configs(manifest, plan, config_file).items():
        if not (found := Dimensions.read(config)):
            return None
        sizes[name] = found
    on_gpu = spec.accelerator != "cpu"
    gpu_bytes = int(gib * GIB) if on_gpu else None
    memory = estimates.estimate_memory(spec, plan, sizes, gpu_bytes)
    warnings = [
        f"spec.allocation: a {role} device needs about {size / GIB:.0f} GiB, but has {gib:g} (--device-memory). "
        f"{_FIXES[role]}"
        for role, size in memory.items()
        if size > gib * GIB
    ]
    staging, chosen = estimates.staging_bytes(plan, sizes["actor"], on_gpu), spec.generation.staging_size
    if chosen and _bytes_of(chosen) < staging:
        warnings.append(f"spec.generation.stagingSize: {chosen} is too small. Set {math.ceil(staging / GIB)}Gi.")
    room, tokens = estimates.cache_room(spec, plan, sizes, gpu_bytes) if plan.generation and gpu_bytes else (None, None)
    return Sizing(
        models=sizes,
        parts=estimates.memory_parts(spec, plan, sizes, gpu_bytes),
        host=estimates.host_bytes(spec, plan, sizes, gpu_bytes),
        cache_room=room,
        cache_room_tokens=tokens,
        micro_batch_tokens=estimates.micro_batch_tokens(spec, plan, sizes, gpu_bytes),
        staging=staging,
        checkpoint=estimates.checkpoint_bytes(plan, sizes),
        warnings=warnings,
    )


def _bytes_of(quantity: str) -> float:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kKMGT]?)(i?)", quantity)
    return (
        float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2].upper() or " ") if match else math.inf
    )
