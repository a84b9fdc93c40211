"""A plan as `rljob plan` prints it."""

from collections.abc import Sequence
from typing import Any

from rljob.sizing import Sizing
from rljob.terminal import table
from rljob_api.auto.search import Option
from rljob_api.dimensions import Dimensions
from rljob_api.hardware import GIB
from rljob_api.plan import Plan, Replica
from rljob_api.spec import RLJob

_PODS_LISTED = 8
_OPTIONS_LISTED = 4
_PARTS = {
    "weights": "weights",
    "optimizer": "optimizer",
    "gradients": "gradients",
    "activations": "activations",
    "logits": "logits",
    "gathered": "gathered weights",
    "generator": "generator",
    "cache": "generator's cache",
    "states": "recurrent states",
    "runtime": "runtime",
}


def plan_as_json(
    job: RLJob, plan: Plan, sizing: Sizing | None, warnings: list[str], options: Sequence[Option] = ()
) -> dict[str, Any]:
    named = {"name": job.name, "algorithm": job.spec.algorithm.name, "allocation": job.spec.allocation}
    if plan.provisional:
        return named | {"options": [], "warnings": warnings}
    return named | {
        "options": [
            option.choice.model_dump() | {"secondsSpentOn": option.seconds, "memoryBytes": option.memory}
            for option in options[:_OPTIONS_LISTED]
        ],
        "trainerDevices": plan.trainer_devices,
        "trainerPods": plan.trainer_pods,
        "devicesPerPod": plan.devices_per_pod,
        "generationBackend": plan.generation.backend if plan.generation else None,
        "generationReplicas": plan.generation_replicas,
        "generationDevices": plan.generation_devices,
        "replicas": [
            {
                "name": replica.name,
                "calls": list(replica.calls),
                "layout": str(replica.layout),
                "backend": replica.backend,
                "trained": replica.trained,
                "refreshedFrom": replica.refreshed_from,
                "adaptersOff": replica.adapters_off,
                "offloaded": replica.offloaded,
                "parameters": sizing.models[replica.name].parameters if sizing else None,
                "activeParameters": sizing.models[replica.name].active_parameters if sizing else None,
            }
            for replica in plan.replicas
        ],
        "memoryBytes": sizing.memory if sizing else None,
        "memoryPartsBytes": sizing.parts if sizing else None,
        "hostMemoryBytes": sizing.host if sizing else None,
        "cacheRoomBytes": sizing.cache_room if sizing else None,
        "cacheRoomTokens": sizing.cache_room_tokens if sizing else None,
        "checkpointBytes": sizing.checkpoint if sizing else None,
        "microBatchTokens": sizing.micro_batch_tokens if sizing else None,
        "stagingBytes": sizing.staging if sizing else None,
        "warnings": warnings,
    }


def plan_as_text(
    job: RLJob, plan: Plan, sizing: Sizing | None, warnings: list[str], options: Sequence[Option] = ()
) -> str:
    warned = [f"warning: {warning}" for warning in warnings]
    if plan.provisional:
        unknown = (
            "The job chooses its allocation at its first start. To see it now, name a config.json with --model-config."
        )
        return "\n".join(
            [
                f"{job.name}: {job.spec.algorithm.name} on {_count(job.spec.devices or 1, 'device')}",
                "",
                unknown,
                *warned,
            ]
        )
    total = plan.trainer_devices + plan.generation_devices
    rehearsal = ", as a rehearsal on tiny random models" if job.spec.rehearsal else ""
    lines = [f"{job.name}: {job.spec.algorithm.name} on {_count(total, 'device')}{rehearsal}", ""]
    lines += _options(options[:_OPTIONS_LISTED]) if options else []
    lines += [*table([("POD", "DEVICES", "RUNS"), *_pods(plan)]), ""]
    if plan.generation and (limits := plan.generation.autoscaling):
        most = plan.trainer_devices + limits.most * plan.generation.devices_each
        start = _count(plan.generation_replicas, "server")
        lines += [
            f"The fleet starts with {start} and keeps {limits.fewest} to {limits.most}: {most} devices at most.",
            "",
        ]
    lines += [*table([("MODEL", "LAYOUT", "BACKEND", "CALLS", "WEIGHTS"), *_models(job, plan)]), ""]
    return "\n".join(lines + _sizes(job, sizing) + warned).rstrip()


def _options(options: Sequence[Option]) -> list[str]:
    best = options[0]
    spent = ", ".join(f"{seconds:.3g} s {name}" for name, seconds in best.seconds.items())
    rows = [
        (
            option.choice.allocation,
            "yes" if option.choice.activation_checkpointing else "no",
            str(option.choice.max_tokens_per_micro_batch),
            f"{option.memory / GIB:.1f}",
            f"{option.choice.step_seconds:g} s",
            "chosen" if option is best else option.why_slower_than(best),
        )
        for option in options
    ]
    return [
        f"Allocation: {best.choice}, for each {best.choice.hardware}.",
        f"A step: about {best.choice.step_seconds:g} s, without rewards and tools: {spent}.",
        "",
        *table([("ALLOCATION", "CHECKPOINTING", "MICRO-BATCH", "GIB", "A STEP", "WHY"), *rows]),
        "",
    ]


def _pods(plan: Plan) -> list[tuple[str, ...]]:
    listed = [range(pod, pod + 1) for pod in range(plan.trainer_pods)]
    rows: list[tuple[str, ...]] = []
    for pods in listed if len(listed) <= _PODS_LISTED else [range(plan.trainer_pods)]:
        ranks = range(plan.ranks_of_pod(pods[0])[0], plan.ranks_of_pod(pods[-1])[-1] + 1)
        rows.append((f"trainer {_span(pods)}", _each(plan.devices_per_pod, pods), f"rank {_span(ranks)}"))
    if plan.generation and plan.generation_replicas:
        servers = range(plan.generation_replicas)
        devices = _each(plan.generation.devices_each, servers)
        rows.append((f"generation {_span(servers)}", devices, f"{plan.generation.backend} server"))
    return rows


def _models(job: RLJob, plan: Plan) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        (replica.name, str(replica.layout), replica.backend, ", ".join(replica.calls) or "-", _weights(replica))
        for replica in plan.replicas
    ]
    if generation := plan.generation:
        when = "after each step" if job.spec.algorithm.trains else "once"
        route = f"pulled through {job.spec.generation.weight_sync}" if generation.decoupled else "synced"
        rows.append(
            ("generator", str(generation.layout), generation.backend, "actor_gen", f"{route} from actor {when}")
        )
    return rows


def _sizes(job: RLJob, sizing: Sizing | None) -> list[str]:
    if sizing is None:
        return ["Memory: not estimated, since a model's config.json is not here. Name one with --model-config."]
    device = "process" if job.spec.accelerator == "cpu" else "GPU"
    needs = " and ".join(f"{size / GIB:.1f} GiB on each {role} {device}" for role, size in sizing.memory.items())
    counts = [f"{name} {_parameters(sizes)}" for name, sizes in sizing.models.items()]
    host = " and ".join(f"{size / GIB:.1f} GiB in each {role} pod" for role, size in sizing.host.items())
    lines = [f"Weights: {'; '.join(counts)}."]
    lines += [f"Memory: about {needs}, with micro-batches of {sizing.micro_batch_tokens} tokens.", ""]
    lines += [*table([("GIB SPENT ON", *map(str.upper, sizing.parts)), *_parts(sizing)]), ""]
    if sizing.cache_room is not None:
        tokens = "" if sizing.cache_room_tokens is None else f", or {sizing.cache_room_tokens:,} tokens a generator"
        lines.append(f"Room for the generator's cache: {sizing.cache_room / GIB:.1f} GiB on each GPU{tokens}.")
    lines.append(f"Host memory: about {host}.")
    if sizing.checkpoint:
        size = sizing.checkpoint
        lines.append(f"A checkpoint: {f'{size / GIB:.1f} GiB' if size >= GIB else f'{size / 2**20:.1f} MiB'}.")
    if sizing.staging:
        lines.append(f"Disk for staging weights: {sizing.staging / GIB:.1f} GiB in each pod.")
    return lines


def _parts(sizing: Sizing) -> list[tuple[str, ...]]:
    roles = sizing.parts.values()
    return [
        (label, *(f"{parts[name] / GIB:.1f}" if name in parts else "-" for parts in roles))
        for name, label in _PARTS.items()
        if any(name in parts for parts in roles)
    ]


def _parameters(sizes: Dimensions) -> str:
    active = f", {_rounded(sizes.active_parameters)} active" if sizes.expert_parameters else ""
    vision = f", {_rounded(sizes.vision_parameters)} for vision" if sizes.vision_parameters else ""
    return f"{_rounded(sizes.parameters)}{active}{vision}"


def _rounded(number: int) -> str:
    """To three digits, as in 1.33B."""
    rounded = float(f"{number:.3g}")
    scale, letter = next((pair for pair in ((1e12, "T"), (1e9, "B"), (1e6, "M")) if rounded >= pair[0]), (1e3, "K"))
    return f"{rounded / scale:g}{letter}"


def _weights(replica: Replica) -> str:
    if replica.trained:
        return "trained"
    if replica.refreshed_from:
        return f"synced from {replica.refreshed_from} before it runs"
    if replica.adapters_off:
        return f"{replica.adapters_off}'s, with the adapters off"
    return "frozen, offloaded between calls"


def _span(numbers: range) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"


def _each(devices: int, pods: range) -> str:
    return f"{devices} each" if len(pods) > 1 else str(devices)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
