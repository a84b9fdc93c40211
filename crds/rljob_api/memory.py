"""An estimate of the memory that one device needs, from the plan and the models' sizes."""

import math
from collections.abc import Mapping

from rljob_api.backends import zero_stage
from rljob_api.dimensions import Dimensions
from rljob_api.plan import Plan, Replica
from rljob_api.spec import RLJobSpec

CHUNK_LOGITS = 1 << 26  # how many logits exist at once: 256 MiB in float32
CACHE_SPARE = 1.25  # how much larger a generator's cache is made than it must be, so that it seldom grows again
RUNTIME_BYTES = 600 << 20  # the libraries, or a GPU's context
_CPU_CACHE_BYTES = 1 << 30
_GPU_CACHE_SHARE = 0.25
_CACHE_TOKENS_OF_ANY_MODEL = 8192
_TOKENIZER_BYTES = 64 << 20
_TYPICAL_PROMPT = 256
_GPU_BUDGETS = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1536, 1024, 512)
# Shares of a GPU's memory.
_FILLED_SHARE = 0.85  # what a default micro-batch may fill; the rest is for the estimate's error, and for gaps
_WHOLE_SHARE = 0.2  # what a sharded model's whole weights and gradients may take, to save gathering them again
_RESIDENT_SHARE = 0.125  # what a built-in generator may keep during training, to save recording its graphs again


def token_budget(spec: RLJobSpec, on_gpu: bool) -> int:
    """The most tokens in one forward pass. A CPU is already at full speed with few."""
    return spec.max_tokens_per_micro_batch or (_GPU_BUDGETS[0] if on_gpu else 768)


def micro_batch_tokens(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None) -> int:
    """The spec's number, or else the largest that fits, or else the largest that needs no more than any other."""
    if gpu_bytes is None or spec.max_tokens_per_micro_batch:
        return token_budget(spec, gpu_bytes is not None)
    needs = {tokens: _trainer(spec, plan, sizes, gpu_bytes, tokens) for tokens in _GPU_BUDGETS}
    room = max(_FILLED_SHARE * gpu_bytes, min(needs.values()))
    return next(tokens for tokens, need in needs.items() if need <= room)


def keeps_whole(replica: Replica, sizes: Dimensions, gpu_bytes: int | None) -> bool:
    """Whether FSDP gathers the weights and reduces the gradients once for an update, and not for each micro-batch."""
    return _Model(replica, sizes, gpu_bytes).keeps_whole


def resident_bytes(spec: RLJobSpec, plan: Plan, actor: Dimensions | None, gpu_bytes: int | None) -> int:
    """The most that a generator on the trainer's devices may keep there between its turns."""
    if not (plan.generation and plan.generation.backend == "hf" and actor and gpu_bytes):
        return 0
    room, needed = _RESIDENT_SHARE * gpu_bytes, _generator(spec, plan, actor, gpu_bytes)
    return int(min(room, 2 * needed)) if needed <= room else 0  # twice, since prompts may be longer than was assumed


def cache_tokens(
    spec: RLJobSpec, sizes: Dimensions | None, number_bytes: int, gpu_bytes: int | None, devices: int
) -> int:
    """How many tokens' keys and values one built-in generator may hold."""
    room = _CPU_CACHE_BYTES if gpu_bytes is None else int(gpu_bytes * _GPU_CACHE_SHARE)
    fitting = devices * room // (sizes.cached_per_token * number_bytes) if sizes else _CACHE_TOKENS_OF_ANY_MODEL
    return spec.generation.max_cache_tokens or fitting


def staging_bytes(plan: Plan, actor: Dimensions, on_gpu: bool) -> int:
    """The local disk that weights take on their way to a generator, in each pod that has them."""
    if plan.generation is None or (plan.generation.backend == "hf" and not plan.generation.decoupled):
        return 0
    versions = 2 if plan.generation.decoupled else 1  # the one in use and the one that arrives
    return versions * (actor.parameters * _number_bytes(plan.replicas[0], on_gpu) + _TOKENIZER_BYTES)


def estimate_memory(
    spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None
) -> dict[str, int]:
    """Bytes on one device of each role. `sizes` is by replica. `gpu_bytes` is one GPU's memory, or None on a CPU."""
    memory = {"trainer": int(_trainer(spec, plan, sizes, gpu_bytes, micro_batch_tokens(spec, plan, sizes, gpu_bytes)))}
    if plan.generation and plan.generation.decoupled:
        memory["generation"] = int(RUNTIME_BYTES + _generator(spec, plan, sizes["actor"], gpu_bytes))
    return memory


def _trainer(spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None, budget: int) -> float:
    """What always stays on the device is added up. Of what the calls need in turn, the largest counts."""
    staying, in_turn = RUNTIME_BYTES + 0.0, [0.0]
    # A sequence that is longer than the budget runs alone, and so does a pair.
    tokens = max(budget, _longest(spec) * (2 if spec.algorithm.row_kind == "pair" else 1))
    if spec.algorithm.name == "onlineDpo":
        tokens = max(tokens, _longest(spec) + spec.sampling.max_new_tokens)
    for replica in plan.replicas:
        if replica.adapters_off:
            continue
        model = _Model(replica, sizes[replica.name], gpu_bytes)
        staying += 0 if replica.offloaded else model.weights() + model.optimizer()
        in_turn.append((model.weights() if replica.offloaded else 0) + model.pass_over(tokens))
    if plan.generation and not plan.generation.decoupled:
        resident = resident_bytes(spec, plan, sizes["actor"], gpu_bytes)
        staying += resident
        in_turn.append(_generator(spec, plan, sizes["actor"], gpu_bytes) - resident)
    return staying + max(in_turn)


def _longest(spec: RLJobSpec) -> int:
    sampled = spec.sampling.max_new_tokens if spec.algorithm.generates else 0
    prompt = spec.data.max_tokens or _TYPICAL_PROMPT
    return spec.agent.max_tokens or prompt + spec.agent.max_turns * sampled if spec.agent else prompt + sampled


def _generator(spec: RLJobSpec, plan: Plan, sizes: Dimensions, gpu_bytes: int | None) -> float:
    assert plan.generation
    devices, number_bytes = plan.generation.devices_each, _number_bytes(plan.replicas[0], gpu_bytes is not None)
    prompts, new = spec.batch_size / max(plan.generation.layout.data, 1), spec.sampling.max_new_tokens
    wanted = CACHE_SPARE * prompts * (_longest(spec) + (spec.algorithm.samples_per_prompt - 1) * new)
    wanted = math.inf if spec.agent else wanted  # episodes stay in the cache until it is full
    cached = min(wanted, cache_tokens(spec, sizes, number_bytes, gpu_bytes, devices)) * sizes.cached_per_token
    whole = 2 * sizes.vocabulary * sizes.width  # the embeddings and the output layer are not split
    return (whole + (sizes.layers * sizes.layer_parameters + cached) / devices) * number_bytes


def _number_bytes(replica: Replica, on_gpu: bool) -> int:
    dtype = "float32" if replica.backend == "mock" else replica.model.dtype or ("bfloat16" if on_gpu else "float32")
    return 4 if dtype == "float32" else 2


class _Model:
    """One replica's bytes on one of its devices."""

    def __init__(self, replica: Replica, sizes: Dimensions, gpu_bytes: int | None) -> None:
        self._replica, self._sizes, layout, options = replica, sizes, replica.layout, replica.model.backend_options
        self._number_bytes = _number_bytes(replica, gpu_bytes is not None)
        # Only Megatron splits the vocabulary along m.
        tables = sizes.embedding_parameters / (layout.tensor if replica.backend == "megatron" else 1)
        self._tables = tables if layout.pipeline == 1 or sizes.tied else tables / 2
        self._parameters = self._tables + sizes.layers * sizes.layer_parameters / (layout.tensor * layout.pipeline)
        self._trains_all = replica.trained and not replica.model.lora
        # In ZeRO's terms: from stage 1 the optimizer is sharded along d, from 2 the gradients, at 3 the weights.
        stage = {"fsdp": 3, "hf": 0, "mock": 0}.get(replica.backend)
        self._stage = zero_stage(replica.backend, layout, options) if stage is None else stage
        self._offloads = options.get("zero_optimization", {}) if gpu_bytes else {}
        # On a CPU, the gaps between tensors take back what fused layers save.
        self._keeps_little = sizes.fused and gpu_bytes is not None and replica.backend not in ("megatron", "mock")
        self._whole = self._parameters * (self._number_bytes + 4 * self._trains_all)
        may_keep = replica.backend == "fsdp" and replica.trained and layout.data > 1 and layout.pipeline == 1
        has_room = self._whole <= _WHOLE_SHARE * (gpu_bytes or 0)
        self.keeps_whole = may_keep and has_room and "reshard_after_forward" not in options

    def weights(self) -> float:
        return 0 if "offload_param" in self._offloads else self._share(3) * self._number_bytes

    def optimizer(self) -> float:
        """AdamW's two means, and float32 master weights where the model computes in less."""
        if not self._trains_all or "offload_optimizer" in self._offloads:
            return 0
        return self._share(1) * (8 if self._number_bytes == 4 else 12)

    def pass_over(self, tokens: int) -> float:
        """Gradients, activations, a slab of logits, and the weights that are gathered."""
        sizes, replica = self._sizes, self._replica
        layer = tokens * self._kept_by_a_layer() * self._number_bytes
        logits = 2 * 4 * min(tokens * sizes.vocabulary, CHUNK_LOGITS)
        if not replica.trained:
            return layer + logits + self._gathered()
        # A pipeline's first stage has 1/p of the layers, and p micro-batches under way.
        kept = tokens * sizes.width * self._number_bytes if replica.model.activation_checkpointing else layer
        gradients = 4 * self._share(2) + self._number_bytes * sizes.vocabulary * sizes.width if self._trains_all else 0
        return gradients + sizes.layers * kept + layer + logits + self._gathered()

    def _kept_by_a_layer(self) -> float:
        """Numbers for each token."""
        sizes, tensor = self._sizes, self._replica.layout.tensor
        if self._keeps_little:
            return 4 * sizes.width + (2 * sizes.query_width + 2 * sizes.key_width + 3 * sizes.feed_forward) / tensor
        split = 2 * sizes.query_width + 3 * sizes.key_width + (4 if sizes.gated else 6) * sizes.feed_forward
        return 6 * sizes.width + split / tensor

    def _gathered(self) -> float:
        layout = self._replica.layout
        if self.keeps_whole:
            return self._whole
        if self._stage < 3 or layout.data == 1:
            return 0
        if self._replica.model.backend_options.get("reshard_after_forward") is False:
            return self._parameters * self._number_bytes
        return (self._tables + 2 * self._sizes.layer_parameters / layout.tensor) * self._number_bytes

    def _share(self, sharded_from: int) -> float:
        return self._parameters / (self._replica.layout.data if self._stage >= sharded_from else 1)
