"""From a spec to what it takes: pods, ranks, and a copy of each model for every layout that it runs in."""

from dataclasses import dataclass, replace
from typing import Literal, cast

from rljob_api.allocation import AUTO, Allocation, Call, GenerationBackend, Layout, divisors, parse_allocation
from rljob_api.backends import check_backend
from rljob_api.errors import ManifestError
from rljob_api.spec import RLJobSpec
from rljob_api.spec.models import ModelSource, ModelSpec
from rljob_api.spec.rewards import RewardSpec

Role = Literal["actor", "reference", "critic", "teacher", "reward"]

DEVICES_PER_MACHINE = 8  # unless trainer.devicesPerPod says
# A role's training call comes first, so that its replica is the one that the others copy.
_ROLE_CALLS: dict[Literal["actor", "critic", "reference", "teacher"], tuple[Call, ...]] = {
    "actor": ("actor_train", "actor_inf"),
    "critic": ("critic_train", "critic_inf"),
    "reference": ("ref_inf",),
    "teacher": ("teacher_inf",),
}


@dataclass(frozen=True)
class Replica:
    """One copy of a model on the trainer's devices, and the calls that it serves."""

    name: str
    role: Role
    field: str  # where the manifest describes the model, for messages
    model: ModelSpec
    layout: Layout
    backend: str
    calls: tuple[Call, ...]
    refreshed_from: str | None = None  # the trained replica whose weights it is given before it runs
    adapters_off: str | None = None  # the LoRA replica that it is, with the adapters switched off
    offloaded: bool = False  # away from its device between its calls

    @property
    def trained(self) -> bool:
        return any(call.endswith("_train") for call in self.calls)


@dataclass(frozen=True)
class Autoscaling:
    fewest: int
    allowed: int  # maxReplicas
    usable: int  # a group goes to one server, and only so many are under way
    depth: int  # batches that may be under way

    @property
    def most(self) -> int:
        return max(min(self.allowed, self.usable), self.fewest)

    def within(self, servers: int) -> int:
        return min(max(servers, self.fewest), self.most)


@dataclass(frozen=True)
class Generation:
    """`layout.data` generators of `layout.tensor * layout.pipeline` devices each."""

    backend: GenerationBackend
    layout: Layout
    decoupled: bool
    autoscaling: Autoscaling | None = None  # then `layout.data` is the number to start with

    @property
    def devices_each(self) -> int:
        return self.layout.tensor * self.layout.pipeline


@dataclass(frozen=True)
class Plan:
    trainer_devices: int
    devices_per_pod: int
    replicas: tuple[Replica, ...]
    generation: Generation | None
    warnings: tuple[str, ...]
    provisional: bool = False  # the allocation is yet to be chosen, which one trainer with one device does

    @property
    def trainer_pods(self) -> int:
        return self.trainer_devices // self.devices_per_pod

    @property
    def generation_replicas(self) -> int:
        """Generation pods, at the start."""
        return self.generation.layout.data if self.generation and self.generation.decoupled else 0

    @property
    def most_generation_replicas(self) -> int:
        autoscaling = self.generation and self.generation.autoscaling
        return autoscaling.most if autoscaling else self.generation_replicas

    @property
    def generation_devices(self) -> int:
        return self.generation_replicas * self.generation.devices_each if self.generation else 0

    def ranks_of_pod(self, pod: int) -> range:
        return range(pod * self.devices_per_pod, (pod + 1) * self.devices_per_pod)


def make_plan(spec: RLJobSpec) -> Plan:
    """Raises ManifestError for a spec whose parts do not fit together."""
    allocation = parse_allocation(_provisional_allocation(spec) if spec.allocation == AUTO else spec.allocation)
    generation = _plan_generation(spec, allocation)
    replicas = _plan_replicas(spec, allocation)
    warnings = [
        warning
        for replica in replicas
        for warning in check_backend(replica.field, replica.backend, replica.layout, replica.model)
    ]
    if spec.generation.autoscale and spec.generation.replicas is not None:
        warnings.append("spec.generation.autoscale is paused while spec.generation.replicas is set. Remove that.")
    for replica in replicas:
        _check_routing(spec, replica)
    groups = [replica.layout.tensor for replica in replicas]
    if generation and not generation.decoupled:
        groups.append(generation.devices_each)
    return Plan(
        trainer_devices=allocation.trainer_devices,
        devices_per_pod=_devices_per_pod(spec.trainer.devices_per_pod, allocation.trainer_devices, groups),
        replicas=tuple(replicas),
        generation=generation,
        warnings=tuple(dict.fromkeys(warnings)),
        provisional=spec.allocation == AUTO,
    )


def needs_servers(spec: RLJobSpec) -> bool:
    """By the settings that cannot change while the job runs."""
    generation = spec.generation
    return bool(spec.algorithm.max_staleness or generation.weight_sync != "http" or generation.episode_processes)


def _provisional_allocation(spec: RLJobSpec) -> str:
    if spec.generation.replicas is not None:
        raise ManifestError(
            "spec.generation.replicas: auto chooses the number of servers. Remove it, or use autoscale."
        )
    if spec.generation.autoscale and not spec.algorithm.max_staleness:
        raise ManifestError(
            "spec.generation.autoscale: it needs generation servers, and auto may choose none. "
            "Remove it, or set algorithm.maxStaleness above 0."
        )
    if not (spec.algorithm.generates and needs_servers(spec)):
        return "d1"
    if spec.devices == 1:
        raise ManifestError("spec.devices: this job needs a generation server beside its trainer. Set 2 or more.")
    return f"{spec.generation.backend or 'hf'}.d1+d1"


def _check_routing(spec: RLJobSpec, replica: Replica) -> None:
    field, layout = replica.field, replica.layout
    if spec.algorithm.routing_replay and replica.role == "actor":
        if not spec.algorithm.generates:
            raise ManifestError(
                f"spec.algorithm.routingReplay: {spec.algorithm.name} does not generate, so there is no choice of "
                "experts to replay. Remove it."
            )
        if replica.backend == "megatron":
            raise ManifestError("spec.algorithm.routingReplay: megatron cannot replay. Use fsdp, or remove it.")
    if replica.model.balancing_coefficient and replica.trained:
        if replica.backend == "megatron":
            raise ManifestError(f"{field}.balancingCoefficient: megatron has no such loss. Use fsdp, or remove it.")
        if layout.pipeline > 1 or layout.context > 1:
            raise ManifestError(
                f"{field}.balancingCoefficient: it needs all layers and whole sequences on one rank, which {layout} "
                f"does not give. Use {layout.with_sizes(pipeline=1, context=1)}, or remove it."
            )


def _plan_generation(spec: RLJobSpec, allocation: Allocation) -> Generation | None:
    chosen, decoupled = spec.generation, allocation.servers is not None
    if not spec.algorithm.generates:
        if decoupled or chosen.backend:
            field = "allocation" if decoupled else "generation.backend"
            raise ManifestError(
                f"spec.{field}: {spec.algorithm.name} does not generate. Remove the generation backend."
            )
        return None
    if not decoupled:
        for field, is_set in (
            ("generation.replicas", chosen.replicas is not None),
            ("generation.autoscale", chosen.autoscale is not None),
            ("generation.weightSync", chosen.weight_sync != "http"),
            ("generation.episodeProcesses", chosen.episode_processes is not None),
            ("algorithm.maxStaleness", spec.algorithm.max_staleness > 0),
        ):
            if is_set:
                raise ManifestError(
                    f"spec.{field}: it needs generation servers, and this allocation has none. "
                    f"Remove it, or use an allocation such as hf.d1m1p1+d{allocation.trainer_devices}m1p1."
                )
    for index, reward in enumerate(spec.rewards):
        if reward.concurrency and reward.concurrency < (chosen.episode_processes or 0):
            raise ManifestError(
                f"spec.generation.episodeProcesses: each needs a part of spec.rewards[{index}].concurrency, which is "
                f"{reward.concurrency}. Lower the one, or raise the other."
            )
    backend = _agree("spec.generation.backend", chosen.backend, allocation.generation_backend) or "hf"
    chosen.check_backend(backend, spec.sampling)
    layout = allocation.servers or allocation.layout("actor_gen")
    if backend == "hf":
        layout = Layout(layout.data * layout.pipeline, layout.tensor)
    autoscaling = None
    if chosen.replicas is not None:
        layout = replace(layout, data=chosen.replicas)
    elif limits := chosen.autoscale:
        depth = spec.algorithm.max_staleness + 1
        autoscaling = Autoscaling(limits.min_replicas, limits.max_replicas, spec.batch_size * depth, depth)
        layout = replace(layout, data=autoscaling.within(layout.data))
    return Generation(cast(GenerationBackend, backend), layout, decoupled, autoscaling)


def _plan_replicas(spec: RLJobSpec, allocation: Allocation) -> list[Replica]:
    replicas: list[Replica] = []
    for role, role_calls in _ROLE_CALLS.items():
        if role == "teacher" and spec.models.teacher and spec.models.teacher.url:
            continue
        by_layout: dict[Layout, list[Call]] = {}
        for call in role_calls:
            if call in spec.algorithm.model_calls:
                by_layout.setdefault(allocation.layout(call), []).append(call)
        if role == "actor" and not by_layout:
            by_layout[Layout(allocation.trainer_devices)] = []  # it only supplies the generators' weights
        model, field = spec.models.resolved(role), f"spec.models.{role}"
        for copy, (layout, calls) in enumerate(by_layout.items()):
            trained = f"{role}_train" in calls
            named = _agree(f"{field}.backend", model.backend, allocation.training_backend if trained else None)
            # A copy only runs forward, so the options of the backend that trains the original do not apply to it.
            backend = _default_backend(layout) if copy or not named else named
            own = model.model_copy(update={"backend_options": {}, "lora": None}) if copy else model
            name, original = (calls[0], role) if copy else (role, None)
            replicas.append(Replica(name, role, field, own, layout, backend, tuple(calls), refreshed_from=original))
    for index, reward in enumerate(spec.rewards):
        if reward.type == "model":
            replicas.append(_reward_replica(index, reward, allocation.layout("rew_inf")))
    return [_place_frozen(replica, replicas, spec) for replica in replicas]


def _reward_replica(index: int, reward: RewardSpec, layout: Layout) -> Replica:
    model = ModelSpec.model_construct(**{name: getattr(reward, name) for name in (*ModelSource.model_fields, "dtype")})
    name, field = f"reward/{reward.key}", f"spec.rewards[{index}]"
    return Replica(name, "reward", field, model, layout, _default_backend(layout), ("rew_inf",))


def _place_frozen(replica: Replica, replicas: list[Replica], spec: RLJobSpec) -> Replica:
    if replica.trained or replica.refreshed_from:
        return replica
    actor = replicas[0]
    if (
        replica.role == "reference"
        and not spec.models.reference
        and actor.model.lora
        and actor.layout == replica.layout
    ):
        return replace(replica, backend=actor.backend, adapters_off=actor.name)
    return replace(replica, offloaded=True)


def _default_backend(layout: Layout) -> str:
    return "hf" if layout.devices == 1 else "fsdp"


def _agree(field: str, in_field: str | None, in_allocation: str | None) -> str | None:
    names = {name.removesuffix("_train") for name in (in_field, in_allocation) if name}
    if len(names) > 1:
        raise ManifestError(f"{field}: is {in_field}, but spec.allocation says {in_allocation}. Keep one of them.")
    return names.pop() if names else None


def _devices_per_pod(chosen: int | None, devices: int, groups: list[int]) -> int:
    """A pod's size divides the trainer's devices, and holds whole tensor-parallel groups."""
    sizes = [n for n in divisors(devices) if all(n % group == 0 for group in groups)]
    if chosen is None:
        return max((n for n in sizes if n <= DEVICES_PER_MACHINE), default=sizes[0])
    if min(chosen, devices) not in sizes:
        raise ManifestError(
            f"spec.trainer.devicesPerPod: {chosen} must divide the trainer's {devices} devices and keep each "
            f"tensor-parallel group in one pod. Use one of: {', '.join(map(str, sizes[:12]))}."
        )
    return min(chosen, devices)
