"""Whether a job can run with a model, as far as its config.json tells. No transformers here."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rljob_api.backends import MEGATRON_ARCHITECTURES, check_divisible, check_splits, count_experts, sizes_named
from rljob_api.errors import ManifestError
from rljob_api.plan import Generation, Replica
from rljob_api.spec import RLJobSpec

Config = Mapping[str, Any]

ARCHITECTURES_FILE = Path(__file__).with_name("architectures.json")


def check_replica(spec: RLJobSpec, replica: Replica, config: Config) -> list[str]:
    """Refuses what can only fail, and returns warnings for what cannot be told from here."""
    field, layout, kind = replica.field, replica.layout, config.get("model_type")
    if config.get("quantization_config"):
        raise ManifestError(f"{field}: its weights are quantized. Use the unquantized model.")
    if replica.backend == "megatron":
        _check_megatron(field, config)
    known = _abilities(replica, config)
    _check_settings(spec, replica, config, known)
    if replica.trained:  # any other runs data-parallel where it cannot be split
        if known is not None:
            check_splits(field, layout, config, _splits(known, config))
        check_divisible(field, layout, config)
    if known is None:
        return list(_unknown_architecture(replica, config))
    is_language = replica.role in ("actor", "reference", "teacher") and spec.algorithm.name != "rewardModel"
    if is_language and "language" not in known:
        raise ManifestError(f"{field}: a {kind} model is no causal language model. Use one such as Qwen3 or Llama.")
    if not is_language and "classifier" not in known:
        raise ManifestError(
            f"{field}: transformers has no classifier for a {kind} model, so it cannot give values or scores. "
            "Name a model of another architecture there."
        )
    return []


def check_generation(spec: RLJobSpec, generation: Generation, actor: Replica, config: Config) -> None:
    new_tokens, layout = spec.sampling.max_new_tokens, generation.layout
    for context in sizes_named(config, ("max_position_embeddings", "n_positions", "max_seq_len")).values():
        if new_tokens > context - 2:
            raise ManifestError(
                f"spec.sampling.maxNewTokens: {new_tokens} leaves no room for a prompt in the model's context of "
                f"{context} tokens. Lower it."
            )
    if generation.backend == "hf" and layout.tensor > 1:
        known = _abilities(actor, config)
        if "model_type" in config and not (known and "m" in known and _packs(known, config)):
            raise ManifestError(
                f"spec.allocation: the built-in generator cannot split a {config['model_type']} model. "
                "Give it m1 and a larger d, or use vllm or sglang."
            )
    check_divisible(f"{actor.field}, as it generates", layout, config, served=generation.backend != "hf")


def is_listed(replica: Replica, config: Config) -> bool:
    """Whether it is known in which ways the model can be split."""
    return _abilities(replica, config) is not None


def unreachable_tokens(tokens: Iterable[int], config: Config) -> set[int]:
    """Those that the model has no logit for."""
    size = sizes_named(config, ("vocab_size",)).get("vocab_size")
    return {token for token in tokens if size and token >= size}


def check_stop_tokens(spec: RLJobSpec, config: Config) -> list[str]:
    """Returns warnings."""
    return [
        f"spec.sampling.stopTokenIds: {token} is beyond the model's vocabulary, so it ends no completion and is "
        "left out of the result. Use an id of this model's tokenizer."
        for token in sorted(unreachable_tokens(spec.sampling.stop_token_ids, config))
    ]


def _splits(known: set[str], config: Config) -> set[str]:
    """The letters of a layout that a model with these abilities can be split by."""
    packs, spreads = _packs(known, config), "routing" in known and count_experts(config) > 0
    return known & {"m", "p"} | {letter for letter, has in (("c", packs), ("e", spreads)) if has}


def _packs(known: set[str], config: Config) -> bool:
    return "packed" in known and _rope_type(config) != "dynamic"


def _check_settings(spec: RLJobSpec, replica: Replica, config: Config, known: set[str] | None) -> None:
    """Those that only some models have a use for."""
    kind = config.get("model_type")
    if replica.model.freeze_vision and kind and not config.get("vision_config"):
        raise ManifestError(f"{replica.field}.freezeVision: a {kind} model has no vision tower. Remove it.")
    for field, is_set in (
        ("spec.algorithm.routingReplay", spec.algorithm.routing_replay and replica.role == "actor"),
        (f"{replica.field}.balancingCoefficient", replica.model.balancing_coefficient > 0),
    ):
        if not is_set or known is None:
            continue
        if not count_experts(config):
            raise ManifestError(f"{field}: this {kind} model has no experts. Remove it.")
        if "routing" not in known or not _packs(known, config):
            raise ManifestError(
                f"{field}: RLJob cannot follow this {kind} model's choice of experts. "
                "Remove it, or use a model such as Qwen3-MoE."
            )


def _abilities(replica: Replica, config: Config) -> set[str] | None:
    """None where the model's own code decides, or a release of transformers other than the one that is listed."""
    listed = _architectures().get(str(config.get("model_type")))
    return None if listed is None or (replica.model.trust_remote_code and config.get("auto_map")) else set(listed)


@functools.cache
def _architectures() -> dict[str, list[str]]:
    return dict(json.loads(ARCHITECTURES_FILE.read_bytes()))


def _unknown_architecture(replica: Replica, config: Config) -> Iterator[str]:
    field, kind = replica.field, config.get("model_type")
    if config.get("auto_map") and not replica.model.trust_remote_code:
        yield f"{field}: a {kind} model seems to need code of its own. Set trustRemoteCode: true if you trust it."
    elif kind:
        yield f"{field}: a {kind} model is not among those known to run. Try the job with --set rehearsal=true."


def _check_megatron(field: str, config: Config) -> None:
    if config.get("model_type", MEGATRON_ARCHITECTURES[0]) not in MEGATRON_ARCHITECTURES:
        problem = f"runs {', '.join(MEGATRON_ARCHITECTURES)} models, and this is {config['model_type']}"
    elif _rope_type(config) in ("dynamic", "longrope"):
        problem = "runs no rotary embeddings that scale with the length"
    elif config.get("hidden_act", "silu") != "silu" or config.get("attention_bias") or config.get("mlp_bias"):
        problem = "runs only models with SiLU, and without attention_bias and mlp_bias"
    else:
        return
    raise ManifestError(f"{field}.backend: megatron {problem}. Use fsdp.")


def _rope_type(config: Config) -> str | None:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    rope = text.get("rope_parameters") or text.get("rope_scaling")
    return rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
