"""Chooses where a job's rollouts run, and how they sample."""

import json
from pathlib import Path
from typing import Any

from rljob_api.spec import RLJobSpec
from rljob_worker.generation.base import Sampling
from rljob_worker.rollouts.base import Rollouts, RolloutsConfig
from rljob_worker.rollouts.decoupled import DecoupledRollouts
from rljob_worker.rollouts.shared import SharedRollouts


def create_rollouts(config: RolloutsConfig) -> Rollouts:
    return DecoupledRollouts(config) if config.generation.decoupled else SharedRollouts(config)


def sampling_of(spec: RLJobSpec, folder: Path, tokenizer: Any) -> Sampling:
    """Of the model's own generation settings only its end tokens count, so that all backends agree."""
    end_tokens = {tokenizer.eos_token_id, *spec.sampling.stop_token_ids}
    for file in (folder / "config.json", folder / "generation_config.json"):
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        named = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
        end_tokens.update(named if isinstance(named, list) else [named])
    return Sampling(
        max_new_tokens=spec.sampling.max_new_tokens,
        temperature=spec.sampling.temperature,
        top_p=spec.sampling.top_p,
        top_k=spec.sampling.top_k,
        stop_token_ids=tuple(sorted(end_tokens - {None})),
        stop=tuple(spec.sampling.stop),
    )
