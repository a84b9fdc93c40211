"""Refuses a job that cannot run with its models, as far as their files are at hand. No torch or network."""

from pathlib import Path

from rljob.model_files import find_config_file, read_config, read_vocabulary
from rljob_api.manifest import Manifest
from rljob_api.model_fit import check_generation, check_replica, check_stop_tokens
from rljob_api.plan import Plan
from rljob_api.replay_fit import check_served_replay
from rljob_api.spec import RLJobSpec


def check_models(manifest: Manifest, spec: RLJobSpec, plan: Plan, stand_in: Path | None = None) -> list[str]:
    """Returns warnings. `stand_in` is the config.json of the models that are not here, apart from reward models."""
    warnings: list[str] = []
    actor = plan.replicas[0]
    actors_file = find_config_file(manifest, actor.model) or stand_in
    if plan.generation:
        check_served_replay(spec, plan.generation, read_config(actors_file) if actors_file else None)
    for replica in plan.replicas:
        is_reward = replica.role == "reward"
        file = find_config_file(manifest, replica.model) or (None if is_reward else stand_in)
        if replica.backend == "megatron" and spec.accelerator == "cpu":
            warnings.append(f"{replica.field}.backend: megatron needs NVIDIA GPUs, and spec.accelerator is cpu.")
        if file is None or not (config := read_config(file)):
            continue
        warnings += check_replica(spec, replica, config)
        if replica is actor and plan.generation:
            check_generation(spec, plan.generation, actor, config)
            warnings += check_stop_tokens(spec, config)
        beside_tokenizer = file if is_reward else actors_file
        if beside_tokenizer and (vocabulary := read_vocabulary(beside_tokenizer.parent)):
            warnings += vocabulary.check(replica.field, config)
    return list(dict.fromkeys(warnings))
