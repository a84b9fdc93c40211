"""An estimate of the memory and the disk that a job needs, from the plan and the models' sizes."""

import math
from collections.abc import Iterable, Mapping

from rljob_api.backends import zero_stage
from rljob_api.dimensions import Dimensions
from rljob_api.model_parts import Layer
from rljob_api.plan import Plan, Replica
from rljob_api.spec import RLJobSpec

CHUNK_LOGITS = 1 << 26  # how many logits exist at once: 256 MiB in float32
CACHE_SPARE = 1.25  # how much larger a generator's cache is made than it must be, so that it seldom grows again
RUNTIME_BYTES = 600 << 20  # the libraries, or a GPU's context
SERVER_SHARE = 0.4  # of a GPU's memory, what vLLM or SGLang takes while it is awake beside the trainer's models
SHARD_BYTES = 1 << 30  # of weights, held in host memory while they are written
_STATE_BYTES = 12  # for each trained weight: itself and AdamW's two means, in float32
_HOST_RUNTIME_BYTES = 3 << 30  # a process that drives a GPU, with CUDA's libraries
_CPU_CACHE_BYTES = 1 << 30
_GPU_CACHE_SHARE = 0.25
_CACHE_TOKENS_OF_ANY_MODEL = 8192
_TOKENIZER_BYTES = 64 << 20
_TYPICAL_PROMPT = 256
BUDGETS = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1536, 1024, 512)
# Shares of a GPU's memory.
FILLED_SHARE = 0.85  # what a default micro-batch may fill; the rest is for the estimate's error, and for gaps
_WHOLE_SHARE = 0.2  # what a sharded model's whole weights and gradients may take, to save gathering them again
_RESIDENT_SHARE = 0.125  # what a built-in generator may keep during training, to save recording its graphs again

Parts = dict[str, float]  # bytes, by what they are spent on


def token_budget(spec: RLJobSpec, on_gpu: bool, models: Iterable[Dimensions] = ()) -> int:
    """The most tokens in one forward pass. A CPU is at full speed with few, but an expert gets only some of them."""
    on_cpu = 2048 if any(sizes.expert_parameters for sizes in models) else 768
    return spec.max_tokens_per_micro_batch or (BUDGETS[0] if on_gpu else on_cpu)


def micro_batch_tokens(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None) -> int:
    """The spec's number, or else the largest that fits, or else the largest that needs no more than any other."""
    if gpu_bytes is None or spec.max_tokens_per_micro_batch:
        return token_budget(spec, gpu_bytes is not None, sizes.values())
    needs = {tokens: _total(_trainer(spec, plan, sizes, gpu_bytes, tokens)) for tokens in BUDGETS}
    room = max(FILLED_SHARE * gpu_bytes, min(needs.values()))
    return next(tokens for tokens, need in needs.items() if need <= room)


def keeps_whole(replica: Replica, sizes: Dimensions, gpu_bytes: int | None) -> bool:
    """Whether FSDP gathers the weights and reduces the gradients once for an update, and not for each micro-batch."""
    return ModelBytes(replica, sizes, gpu_bytes).keeps_whole


def resident_bytes(spec: RLJobSpec, plan: Plan, actor: Dimensions | None, gpu_bytes: int | None) -> int:
    """The most that a generator on the trainer's devices may keep there between its turns."""
    if not (plan.generation and plan.generation.backend == "hf" and actor and gpu_bytes):
        return 0
    room, needed = _RESIDENT_SHARE * gpu_bytes, _total(_generator(spec, plan, actor, gpu_bytes))
    return int(min(room, 2 * needed)) if needed <= room else 0  # twice, since prompts may be longer than was assumed


def cache_tokens(
    spec: RLJobSpec, sizes: Dimensions | None, number_bytes: int, gpu_bytes: int | None, devices: int
) -> int:
    """How many tokens' keys and values one built-in generator may hold."""
    room, each = _cache_bytes(gpu_bytes), sizes.cached_per_token * number_bytes if sizes else 0
    return spec.generation.max_cache_tokens or (devices * room // each if each else _CACHE_TOKENS_OF_ANY_MODEL)


def most_states(sizes: Dimensions | None, gpu_bytes: int | None) -> int | None:
    """How many sequences one built-in generator may run at once, if the model has recurrent layers."""
    each = 4 * sizes.state_per_sequence if sizes else 0
    return max(_cache_bytes(gpu_bytes) // each, 1) if each else None


def cache_room(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int) -> tuple[int, int | None]:
    """The bytes that all else leaves for keys and values on one GPU, and how many tokens that is for its generator."""
    assert plan.generation
    actor, built_in = sizes["actor"], plan.generation.backend == "hf"
    room = gpu_bytes - (RUNTIME_BYTES if plan.generation.decoupled else _total(_staying(plan, sizes, gpu_bytes)))
    if not (built_in or plan.generation.decoupled):
        room = min(room, SERVER_SHARE * gpu_bytes)
    room = max(room - _total(_generator(spec, plan, actor, gpu_bytes) | {"cache": 0}), 0)
    each = _cached_per_device(plan, actor) * _number_bytes(plan.replicas[0], on_gpu=True)
    return int(room), int(room // each) if each else None


def generator_tokens(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None) -> float:
    """How many tokens one generator can hold at once."""
    assert plan.generation
    number_bytes, devices = _number_bytes(plan.replicas[0], gpu_bytes is not None), plan.generation.devices_each
    limited = plan.generation.backend == "hf" or spec.generation.max_cache_tokens
    allowed = cache_tokens(spec, sizes["actor"], number_bytes, gpu_bytes, devices) if limited else math.inf
    room = cache_room(spec, plan, sizes, gpu_bytes)[1] if gpu_bytes else None
    return allowed if room is None else min(allowed, room)


def generator_parameters(plan: Plan, sizes: Dimensions) -> float:
    """On one device. The tables and the tower are not split, nor are the built-in generator's experts."""
    assert plan.generation
    experts = sizes.expert_parameters if plan.generation.backend == "hf" else 0
    whole = 2 * sizes.vocabulary * sizes.width + sizes.vision_parameters + experts
    return whole + (sizes.stack_parameters - experts) / plan.generation.devices_each


def staging_bytes(plan: Plan, actor: Dimensions, on_gpu: bool) -> int:
    """The local disk that weights take on their way to a generator, in each pod that has them."""
    if plan.generation is None or (plan.generation.backend == "hf" and not plan.generation.decoupled):
        return 0
    versions = 2 if plan.generation.decoupled else 1  # a whole one, and its patches or the patched copy
    lora = plan.replicas[0].model.lora if plan.generation.decoupled else None
    numbers = actor.parameters + (actor.adapter_parameters(lora.rank) if lora else 0)
    return versions * (numbers * _number_bytes(plan.replicas[0], on_gpu) + _TOKENIZER_BYTES)


def checkpoint_bytes(plan: Plan, sizes: Mapping[str, Dimensions]) -> int:
    return _STATE_BYTES * sum(_trained_parameters(replica, sizes[replica.name]) for replica in plan.replicas)


def estimate_memory(
    spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None
) -> dict[str, int]:
    """Bytes on one device of each role. `sizes` is by replica. `gpu_bytes` is one GPU's memory, or None on a CPU."""
    return {role: sum(parts.values()) for role, parts in memory_parts(spec, plan, sizes, gpu_bytes).items()}


def memory_parts(
    spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None
) -> dict[str, dict[str, int]]:
    """What `estimate_memory` adds up: all that a device holds at its fullest."""
    roles = {"trainer": _trainer(spec, plan, sizes, gpu_bytes, micro_batch_tokens(spec, plan, sizes, gpu_bytes))}
    if plan.generation and plan.generation.decoupled:
        roles["generation"] = {"runtime": RUNTIME_BYTES} | _generator(spec, plan, sizes["actor"], gpu_bytes)
    return {role: {name: int(size) for name, size in parts.items() if size >= 1} for role, parts in roles.items()}


def host_bytes(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None) -> dict[str, int]:
    """The machine's own memory, for one pod of each role. Rows, samples and reward functions come on top."""
    on_gpu = gpu_bytes is not None
    each = estimate_memory(spec, plan, sizes, gpu_bytes)
    each = dict.fromkeys(each, _HOST_RUNTIME_BYTES) if on_gpu else each
    models = [
        ModelBytes(replica, sizes[replica.name], gpu_bytes) for replica in plan.replicas if not replica.adapters_off
    ]
    rank = each["trainer"] + sum(model.on_the_host() for model in models)
    host = {"trainer": int(plan.devices_per_pod * rank + min(4 * sizes["actor"].parameters, 2 * SHARD_BYTES))}
    if plan.generation and plan.generation.decoupled:
        host["generation"] = plan.generation.devices_each * each["generation"]
        if not (actor := plan.replicas[0]).model.lora:  # each rank's share of the last version, to compare with
            served = sizes["actor"].parameters * _number_bytes(actor, on_gpu)
            host["trainer"] += served * plan.devices_per_pod // actor.layout.devices
    return host


def _trainer(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None, budget: int) -> Parts:
    """What always stays on the device is added up. Of what the calls need in turn, the largest counts."""
    # A sequence that is longer than the budget runs alone, and so does a pair.
    alone = longest_sequence(spec) * (2 if spec.algorithm.row_kind == "pair" else 1)
    if spec.algorithm.name == "onlineDpo":
        alone = max(alone, longest_sequence(spec) + spec.sampling.max_new_tokens)
    shared = plan.generation is not None and not plan.generation.decoupled
    resident = resident_bytes(spec, plan, sizes["actor"], gpu_bytes) if shared else 0
    if shared and gpu_bytes is None and _number_bytes(plan.replicas[0], on_gpu=False) == 4:
        resident = 2 * sizes["actor"].expert_parameters  # in 16 bits, while they do not change
    in_turn: list[Parts] = [{}]
    for replica in plan.replicas:
        if not replica.adapters_off:
            model = ModelBytes(replica, sizes[replica.name], gpu_bytes)
            own = {"weights": model.weights() if replica.offloaded else 0, "generator": resident}
            in_turn.append(own | model.pass_over(max(budget, math.ceil(alone / replica.layout.context))))
    if shared:
        in_turn.append(_generator(spec, plan, sizes["actor"], gpu_bytes))
    parts, fullest = _staying(plan, sizes, gpu_bytes), max(in_turn, key=_total)
    return parts | {name: parts.get(name, 0) + size for name, size in fullest.items()}


def _staying(plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None) -> Parts:
    staying = (replica for replica in plan.replicas if not (replica.adapters_off or replica.offloaded))
    models = [ModelBytes(replica, sizes[replica.name], gpu_bytes) for replica in staying]
    return {
        "runtime": RUNTIME_BYTES,
        "weights": sum(model.weights() for model in models),
        "optimizer": sum(model.optimizer() for model in models),
    }


def _cache_bytes(gpu_bytes: int | None) -> int:
    return _CPU_CACHE_BYTES if gpu_bytes is None else int(gpu_bytes * _GPU_CACHE_SHARE)


def _total(parts: Parts) -> float:
    return sum(parts.values())


def row_tokens(spec: RLJobSpec) -> int:
    return spec.data.max_tokens or _TYPICAL_PROMPT


def longest_sequence(spec: RLJobSpec) -> int:
    sampled = spec.sampling.max_new_tokens if spec.algorithm.generates else 0
    prompt = row_tokens(spec)
    return spec.agent.max_tokens or prompt + spec.agent.max_turns * sampled if spec.agent else prompt + sampled


def _generator(spec: RLJobSpec, plan: Plan, sizes: Dimensions, gpu_bytes: int | None) -> Parts:
    assert plan.generation
    devices, number_bytes = plan.generation.devices_each, _number_bytes(plan.replicas[0], gpu_bytes is not None)
    prompts, new = spec.batch_size / max(plan.generation.layout.data, 1), spec.sampling.max_new_tokens
    wanted = CACHE_SPARE * prompts * (longest_sequence(spec) + (spec.algorithm.samples_per_prompt - 1) * new)
    wanted = math.inf if spec.agent else wanted  # episodes stay in the cache until it is full
    cached = min(wanted, cache_tokens(spec, sizes, number_bytes, gpu_bytes, devices))
    running = min(prompts * spec.algorithm.samples_per_prompt, max(cached / new, 1), most_states(sizes, gpu_bytes) or 0)
    return {
        "generator": generator_parameters(plan, sizes) * number_bytes,
        "cache": cached * _cached_per_device(plan, sizes) * number_bytes,
        "states": running * sizes.state_per_sequence * 4 / devices,
    }


def _cached_per_device(plan: Plan, sizes: Dimensions) -> float:
    """Numbers for each token."""
    assert plan.generation
    if plan.generation.backend != "hf" and sizes.served_per_token != sizes.cached_per_token:
        return sizes.served_per_token / plan.generation.layout.pipeline  # a latent has no heads to split
    return sizes.cached_per_token / plan.generation.devices_each


def _trained_parameters(replica: Replica, sizes: Dimensions) -> int:
    if not replica.trained:
        return 0
    if replica.model.lora:
        return sizes.adapter_parameters(replica.model.lora.rank)
    return sizes.parameters - replica.model.freeze_vision * sizes.vision_parameters


def _number_bytes(replica: Replica, on_gpu: bool) -> int:
    dtype = "float32" if replica.backend == "mock" else replica.model.dtype or ("bfloat16" if on_gpu else "float32")
    return 4 if dtype == "float32" else 2


class ModelBytes:
    """One replica's bytes on one of its devices."""

    def __init__(self, replica: Replica, sizes: Dimensions, gpu_bytes: int | None) -> None:
        self._replica, self._sizes, layout, options = replica, sizes, replica.layout, replica.model.backend_options
        self._on_gpu = gpu_bytes is not None
        self.number_bytes = _number_bytes(replica, self._on_gpu)
        # Only Megatron splits the vocabulary and the experts along m.
        self._cuts = layout.tensor if replica.backend == "megatron" else 1
        tables = sizes.embedding_parameters / self._cuts
        self._tables = (tables if layout.pipeline == 1 or sizes.tied else tables / 2) + sizes.vision_parameters
        dense = (sizes.stack_parameters - sizes.expert_parameters) / (layout.tensor * layout.pipeline)
        experts = sizes.expert_parameters / (self._cuts * layout.pipeline)
        self._parameters, self.own_experts = self._tables + dense + experts, experts / layout.expert
        self.computed_with = self._tables + dense + self.own_experts
        self._shards = layout.data * layout.context
        self._trains_all = replica.trained and not replica.model.lora
        self.trained_share = _trained_parameters(replica, sizes) / sizes.parameters
        # In ZeRO's terms: from stage 1 the optimizer is sharded along d and c, from 2 the gradients, at 3 the weights.
        stage = {"fsdp": 3, "hf": 0, "mock": 0}.get(replica.backend)
        self.stage = zero_stage(replica.backend, layout, options) if stage is None else stage
        self._offloads = options.get("zero_optimization", {}) if gpu_bytes else {}
        # On a CPU, the gaps between tensors take back what fused layers save.
        self._keeps_little = sizes.fused and self._on_gpu and replica.backend not in ("megatron", "mock")
        self._experts_in_turn = not self._on_gpu and self.number_bytes == 4 and replica.backend in ("fsdp", "hf")
        self._whole = self.computed_with * (self.number_bytes + 4 * self._trains_all)
        may_keep = replica.backend == "fsdp" and replica.trained and self._shards > 1 and layout.pipeline == 1
        has_room = self._whole <= _WHOLE_SHARE * (gpu_bytes or 0)
        self.keeps_whole = may_keep and has_room and "reshard_after_forward" not in options

    def weights(self) -> float:
        return 0 if "offload_param" in self._offloads else self._share(3) * self.number_bytes

    def optimizer(self) -> float:
        """AdamW's two means, and float32 master weights where the model computes in less."""
        if "offload_optimizer" in self._offloads:
            return 0
        return self._trained(1) * (8 if self.number_bytes == 4 else _STATE_BYTES)

    def on_the_host(self) -> float:
        """A checkpoint's copy of the rank's state, and what is offloaded from a GPU."""
        away = "offload_param" in self._offloads or (self._replica.offloaded and self._on_gpu)
        copies = 2 if "offload_optimizer" in self._offloads else 1
        return copies * self._trained(1) * _STATE_BYTES + away * self._share(3) * self.number_bytes

    def pass_over(self, tokens: int) -> Parts:
        """Gradients, activations, a slab of logits, and the weights that are gathered."""
        sizes, replica = self._sizes, self._replica
        layers = {layer: tokens * self._kept_by(layer) * self.number_bytes for layer in sizes.kinds}
        logits = 2 * 4 * min(tokens * sizes.vocabulary, CHUNK_LOGITS)
        parts = {"activations": max(layers.values()), "logits": logits, "gathered": self._gathered()}
        if not replica.trained:
            return parts
        # A pipeline's first stage has 1/p of the layers, and p micro-batches under way.
        inputs = len(sizes.stack) * tokens * sizes.width * self.number_bytes
        everything = sum(kept * sizes.kinds[layer] for layer, kept in layers.items())
        parts["activations"] += inputs if replica.model.activation_checkpointing else everything
        return {"gradients": 4 * self._trained(2) + self._unreduced()} | parts

    def _kept_by(self, layer: Layer) -> float:
        """Numbers for each token."""
        mixer, tensor = layer.mixer, self._replica.layout.tensor
        if self._keeps_little:
            return 4 * layer.width + (mixer.products + mixer.cached + 3 * layer.feed_forward) / tensor
        factor, inner = 4 if layer.gated else 6, layer.expert_width / self._cuts
        # Plainly, each choice of an expert has its copy of the token, its result, and that again in the tokens' order.
        choice = 2 * inner if self._experts_in_turn else 3 * layer.width + factor * inner
        return 6 * layer.width + (mixer.kept + factor * layer.feed_forward) / tensor + layer.choices * choice

    def _unreduced(self) -> float:
        """Gradients that come in one piece, before they are added to the rank's own: a table's, a layer's experts'."""
        sizes, layout = self._sizes, self._replica.layout
        experts = max(layer.expert_parameters for layer in sizes.kinds) / (layout.expert * self._cuts)
        whole = self.number_bytes * sizes.vocabulary * sizes.width + (self.number_bytes + 4) * experts
        return whole if self._trains_all else 0

    def _gathered(self) -> float:
        layout = self._replica.layout
        if self.keeps_whole:
            return self._whole
        if self.stage < 3 or self._shards == 1:
            return 0
        if self._replica.model.backend_options.get("reshard_after_forward") is False:
            return self.computed_with * self.number_bytes
        largest = max(
            (each.parameters - each.expert_parameters) / layout.tensor + each.expert_parameters / layout.expert
            for each in self._sizes.kinds
        )
        return (self._tables + 2 * largest) * self.number_bytes

    def _trained(self, sharded_from: int) -> float:
        return self._share(sharded_from) * self.trained_share

    def _share(self, sharded_from: int) -> float:
        return self._parameters / self._shards if self.stage >= sharded_from else self.computed_with
