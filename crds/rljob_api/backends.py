"""Which layouts and options each training backend accepts. Checked by the plan, so without torch."""

import math
from collections.abc import Container, Mapping
from typing import Any

from rljob_api.allocation import DIMENSIONS, Layout, divisors
from rljob_api.errors import ManifestError, suggest
from rljob_api.spec.models import ModelSpec

MEGATRON_ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe")

_LACKING_DIMENSIONS = {"deepspeed": ("context", "expert"), "megatron": ("context",)}
_ONE_DEVICE_OPTIONS: dict[str, type] = {"fused": bool, "init_scale": int, "growth_interval": int}
_TYPED_OPTIONS: dict[str, dict[str, type]] = {
    "hf": _ONE_DEVICE_OPTIONS,
    "fsdp": _ONE_DEVICE_OPTIONS | {"reshard_after_forward": bool},
    "mock": {},
    "megatron": {"zero_optimization": dict, "transformer": dict, "ddp": dict, "optimizer": dict},
}
_LOSS_SCALE_OPTIONS = {"initial_scale_power": int, "loss_scale_window": int}
_TYPE_NAMES = {bool: "true or false", int: "a whole number above 0", dict: "a mapping"}
# DeepSpeed's options that the manifest decides, and the fields that decide them.
_DEEPSPEED_RESERVED = {
    "optimizer": "the model's optimizer",
    "scheduler": "optimizer.schedule",
    "gradient_clipping": "optimizer.maxGradNorm",
    "train_batch_size": "batchSize",
    "train_micro_batch_size_per_gpu": "maxTokensPerMicroBatch",
    "gradient_accumulation_steps": "maxTokensPerMicroBatch",
    "tensor_parallel": "m in the allocation",
    "pipeline": "p in the allocation",
    "bf16": "the model's dtype",
    "data_types": "the model's dtype",
}
_DEFAULT_ZERO_STAGE = 1
_SIZES = range(1, 257)
_KEY_HEADS = "num_key_value_heads"
_QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads")
_HEAD_COUNTS = (*_QUERY_HEADS, _KEY_HEADS)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")


def check_backend(field: str, backend: str, layout: Layout, model: ModelSpec) -> list[str]:
    """Refuses what the backend cannot do and returns warnings for what it will do differently."""
    if backend == "hf" and layout.devices > 1:
        raise ManifestError(f"{field}.backend: hf runs on one device, but {layout} takes {layout.devices}. Use fsdp.")
    _check_dimensions(field, backend, layout)
    if model.lora and backend not in ("hf", "fsdp"):
        raise ManifestError(f"{field}.lora: {backend} does not train adapters. Use hf or fsdp, or remove it.")
    options, where = model.backend_options, f"{field}.backendOptions"
    if backend == "deepspeed":
        _check_deepspeed_options(where, options)
    else:
        _check_typed_options(where, _TYPED_OPTIONS[backend], options)
    if backend in ("deepspeed", "megatron"):
        return _check_zero(f"{where}.zero_optimization", backend, layout, options)
    if backend == "mock" and model.dtype not in (None, "float32"):
        return [f"{field}.dtype: mock has no mixed precision, and computes in float32."]
    return []


def zero_stage(backend: str, layout: Layout, options: Mapping[str, Any]) -> int:
    """The ZeRO stage that deepspeed or megatron runs at."""
    asked = options.get("zero_optimization", {}).get("stage", _DEFAULT_ZERO_STAGE)
    return min(asked, 1) if backend == "megatron" or layout.pipeline > 1 else asked


def check_divisible(field: str, layout: Layout, config: Mapping[str, Any], served: bool = False) -> None:
    """`config` is the model's config.json. `served` is for vLLM and SGLang, which copy key heads and cut anywhere."""
    heads = sizes_named(config, (*_HEAD_COUNTS, "intermediate_size"))

    def misfits(size: int) -> list[str]:
        copied = {_KEY_HEADS} if served and size % heads.get(_KEY_HEADS, 1) == 0 else set()
        return [f"{name} is {count}" for name, count in heads.items() if count % size and name not in copied]

    if facts := misfits(layout.tensor):
        raise _not_divisible(field, layout, "m", facts[0], [n for n in _SIZES if not misfits(n)])
    for count in sizes_named(config, _LAYER_COUNTS).values():
        working = [n for n in _SIZES if (n <= count if served else count % n == 0)]
        if layout.pipeline not in working:
            raise _not_divisible(field, layout, "p", f"number of layers is {count}", working)
    for count in sizes_named(config, _QUERY_HEADS).values():
        if count % (layout.context * layout.tensor) and layout.context > 1:
            raise ManifestError(
                f"{field}: it has {count} attention heads, which c·m in {layout} does not divide. "
                + instead(layout, config)
            )
    if (count := count_experts(config)) % layout.expert:
        raise ManifestError(
            f"{field}: it has {count} experts, which e in {layout} does not divide. {instead(layout, config)}"
        )


def count_experts(config: Mapping[str, Any]) -> int:
    """In a layer that has any. 0 for a dense model."""
    return next((count for count in sizes_named(config, _EXPERT_COUNTS).values() if count > 1), 0)


def instead(layout: Layout, config: Mapping[str, Any]) -> str:
    """Names the nearest layout on the same devices that divides all of the model's sizes, so one edit is enough."""
    tensor = math.gcd(layout.tensor, *sizes_named(config, (*_HEAD_COUNTS, "intermediate_size")).values())
    nearest = layout.with_sizes(
        tensor=tensor,
        pipeline=math.gcd(layout.pipeline, *sizes_named(config, _LAYER_COUNTS).values()),
        context=math.gcd(layout.context, *(count // tensor for count in sizes_named(config, _QUERY_HEADS).values())),
    )
    working = divisors(math.gcd(nearest.shards, count_experts(config) or 1))
    expert = min(working, key=lambda size: abs(size - layout.expert))
    return f"In spec.allocation, give it {nearest.with_sizes(expert=expert)}."


def check_splits(field: str, layout: Layout, config: Mapping[str, Any], possible: Container[str]) -> None:
    """`possible` holds the letters, other than d, that the model can be split by."""
    lacking = [each for each in DIMENSIONS[1:] if layout.size(each) > 1 and each.letters[0] not in possible]
    if lacking:
        letter = lacking[0].letters[0]
        reasons = {"c": ", since it does not run packed", "e": "" if count_experts(config) else ", having no experts"}
        raise ManifestError(
            f"{field}: a {config.get('model_type')} model cannot be split by {letter}{reasons.get(letter, '')}. "
            + instead(layout.with_sizes(**{each.name: 1 for each in lacking}), config)
        )


def sizes_named(config: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, int]:
    """Those that the config of a model, or of its text part, has."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    return {name: text[name] for name in names if isinstance(text.get(name), int) and text[name] > 0}


def _not_divisible(field: str, layout: Layout, dimension: str, fact: str, working: list[int]) -> ManifestError:
    return ManifestError(
        f"{field}: its {fact}, which {dimension} in {layout} does not divide. "
        f"In spec.allocation, set {dimension} to one of: {', '.join(map(str, working))}."
    )


def _check_dimensions(field: str, backend: str, layout: Layout) -> None:
    lacking = [name for name in _LACKING_DIMENSIONS.get(backend, ()) if getattr(layout, name) > 1]
    if lacking:
        raise ManifestError(
            f"{field}.backend: {backend} has no {' or '.join(lacking)} parallelism. "
            f"Use fsdp, or {layout.with_sizes(**dict.fromkeys(lacking, 1))} in place of {layout}."
        )


def _check_typed_options(where: str, known: Mapping[str, type], options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in known:
            fix = suggest(name, known) if known else "It takes none."
            raise ManifestError(f"{where}.{name}: this backend has no such option. {fix}")
        if type(value) is not known[name] or (type(value) is int and value < 1):
            raise ManifestError(f"{where}.{name}: must be {_TYPE_NAMES[known[name]]}.")


def _check_deepspeed_options(where: str, options: Mapping[str, Any]) -> None:
    for name in options.keys() & _DEEPSPEED_RESERVED.keys():
        raise ManifestError(f"{where}.{name}: RLJob sets it. Remove it, and use {_DEEPSPEED_RESERVED[name]}.")
    for name in ("fp16", "zero_optimization"):
        if not isinstance(options.get(name, {}), dict):
            raise ManifestError(f"{where}.{name}: must be a mapping.")
    _check_typed_options(f"{where}.fp16", _LOSS_SCALE_OPTIONS, options.get("fp16", {}))


def _check_zero(where: str, backend: str, layout: Layout, options: Mapping[str, Any]) -> list[str]:
    zero = options.get("zero_optimization", {})
    asked = zero.get("stage", _DEFAULT_ZERO_STAGE)
    if type(asked) is not int or not 0 <= asked <= 3:
        raise ManifestError(f"{where}.stage: must be 0, 1, 2 or 3.")
    stage = zero_stage(backend, layout, options)
    if backend == "megatron":
        if asked == 3:
            raise ManifestError(f"{where}.stage: megatron has no ZeRO 3. Use stage 1, or deepspeed or fsdp.")
        for name in zero.keys() - {"stage"}:
            raise ManifestError(f"{where}.{name}: megatron takes only `stage`. To offload, use deepspeed.")
    for name, lowest in (("offload_optimizer", 1), ("offload_param", 3)):
        if name in zero and (not isinstance(zero[name], dict) or zero[name].get("device") != "cpu"):
            raise ManifestError(f"{where}.{name}: only host memory is supported. Write {{device: cpu}}.")
        if name in zero and stage < lowest:
            raise ManifestError(
                f"{where}.{name}: it needs ZeRO {lowest} or above, but {layout} runs at ZeRO {stage}. "
                "Raise the stage, with p at 1, or remove it."
            )
    if stage == asked:
        return []
    reason = "megatron has no ZeRO 2" if backend == "megatron" else "pipeline stages need their whole gradients"
    return [f"{where}.stage: {reason}, so ZeRO {asked} becomes ZeRO 1."]
