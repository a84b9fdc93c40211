"""An estimate of the memory that one device needs, from the plan and the models' sizes."""

from collections.abc import Mapping

from rljob_api.backends import zero_stage
from rljob_api.dimensions import Dimensions
from rljob_api.plan import Plan, Replica
from rljob_api.spec import RLJobSpec

CHUNK_LOGITS = 1 << 26  # how many logits exist at once: 256 MiB in float32
RUNTIME_BYTES = 600 << 20  # the libraries, or a GPU's context
_CPU_CACHE_BYTES = 1 << 30
_GPU_CACHE_SHARE = 0.25
_CACHE_TOKENS_OF_ANY_MODEL = 8192
_TOKENIZER_BYTES = 64 << 20
_TYPICAL_PROMPT = 256


def token_budget(spec: RLJobSpec, on_gpu: bool) -> int:
    """Tokens in a micro-batch. A CPU is already at full speed with few."""
    return spec.max_tokens_per_micro_batch or (16384 if on_gpu else 768)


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
    return versions * (actor.parameters * _Model(plan.replicas[0], actor, on_gpu).number_bytes + _TOKENIZER_BYTES)


def estimate_memory(
    spec: RLJobSpec, plan: Plan, sizes: Mapping[str, Dimensions], gpu_bytes: int | None
) -> dict[str, int]:
    """Bytes on one device of each role. `sizes` is by replica. `gpu_bytes` is one GPU's memory, or None on a CPU.

    What always stays on the device is added up. Of what the calls need in turn, the largest counts.
    """
    on_gpu = gpu_bytes is not None
    staying, in_turn = RUNTIME_BYTES + 0.0, [0.0]
    for replica in plan.replicas:
        if replica.adapters_off:
            continue
        model = _Model(replica, sizes[replica.name], on_gpu)
        staying += 0 if replica.offloaded else model.weights() + model.optimizer()
        in_turn.append((model.weights() if replica.offloaded else 0) + model.pass_over(token_budget(spec, on_gpu)))
    generator = _generator(spec, plan, _Model(plan.replicas[0], sizes["actor"], on_gpu), gpu_bytes)
    if plan.generation and plan.generation.decoupled:
        return {"trainer": int(staying + max(in_turn)), "generation": int(RUNTIME_BYTES + generator)}
    return {"trainer": int(staying + max(*in_turn, generator))}


def _generator(spec: RLJobSpec, plan: Plan, actor: "_Model", gpu_bytes: int | None) -> float:
    if plan.generation is None:
        return 0
    devices, sizes = plan.generation.devices_each, actor.sizes
    samples = spec.batch_size * spec.algorithm.samples_per_prompt / max(plan.generation.layout.data, 1)
    wanted = samples * ((spec.data.max_tokens or _TYPICAL_PROMPT) + spec.sampling.max_new_tokens)
    cached = min(wanted, cache_tokens(spec, sizes, actor.number_bytes, gpu_bytes, devices)) * sizes.cached_per_token
    whole = 2 * sizes.vocabulary * sizes.width  # the embeddings and the output layer are not split
    return (whole + (sizes.layers * sizes.layer_parameters + cached) / devices) * actor.number_bytes


class _Model:
    """One replica's bytes on one of its devices."""

    def __init__(self, replica: Replica, sizes: Dimensions, on_gpu: bool) -> None:
        self._replica, self.sizes, layout = replica, sizes, replica.layout
        dtype = "float32" if replica.backend == "mock" else replica.model.dtype or ("bfloat16" if on_gpu else "float32")
        self.number_bytes = 4 if dtype == "float32" else 2
        self._parameters = sizes.parameters / (layout.tensor * layout.pipeline)
        self._trains_all = replica.trained and not replica.model.lora
        # In ZeRO's terms: from stage 1 the optimizer is sharded along d, from 2 the gradients, at 3 the weights.
        self._stage = {"fsdp": 3, "hf": 0, "mock": 0}.get(replica.backend)
        if self._stage is None:
            self._stage = zero_stage(replica.backend, layout, replica.model.backend_options)
        self._offloads = replica.model.backend_options.get("zero_optimization", {}) if on_gpu else {}

    def weights(self) -> float:
        return 0 if "offload_param" in self._offloads else self._share(3) * self.number_bytes

    def optimizer(self) -> float:
        """AdamW's two means, and float32 master weights where the model computes in less."""
        if not self._trains_all or "offload_optimizer" in self._offloads:
            return 0
        return self._share(1) * (8 if self.number_bytes == 4 else 12)

    def pass_over(self, tokens: int) -> float:
        """Gradients, activations, a chunk of logits, and the weights that are gathered for a moment."""
        sizes, replica = self.sizes, self._replica
        split = 2 * sizes.query_width + 3 * sizes.key_width + (4 if sizes.gated else 6) * sizes.feed_forward
        layer = tokens * (6 * sizes.width + split / replica.layout.tensor) * self.number_bytes
        logits = 2 * 4 * min(tokens * sizes.vocabulary, CHUNK_LOGITS)
        gathers = self._stage == 3 and replica.layout.data > 1
        gathered = (sizes.embedding_parameters + 2 * sizes.layer_parameters) * self.number_bytes if gathers else 0
        if not replica.trained:
            return layer + logits + gathered
        # A pipeline's first stage has 1/p of the layers, and p micro-batches under way.
        kept = tokens * sizes.width * self.number_bytes if replica.model.activation_checkpointing else layer
        gradients = 4 * (self._share(2) + sizes.vocabulary * sizes.width) if self._trains_all else 0
        return gradients + sizes.layers * kept + layer + logits + gathered

    def _share(self, sharded_from: int) -> float:
        assert self._stage is not None
        return self._parameters / (self._replica.layout.data if self._stage >= sharded_from else 1)
