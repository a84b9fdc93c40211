"""What is said about a job, in the dashboard and by `rljob list` alike."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rljob_api.auto.choice import Choice, with_choice
from rljob_api.errors import ManifestError
from rljob_api.plan import Plan, make_plan
from rljob_api.status import Phase
from rljob_api.validation import parse_spec
from rljob_operator.jobs.curves import is_number
from rljob_operator.jobs.history import Json
from rljob_operator.jobs.standing import standing_of

_HOLDING = (Phase.STARTING, Phase.RUNNING)
_WANTING = (*_HOLDING, Phase.PENDING, Phase.RESTARTING)


def summarize(job: Mapping[str, Any], glance: Mapping[str, Any]) -> Json:
    """`glance` is that of its curves. It may also say how many `placed` pods of each role the job has."""
    metadata, spec, status = job["metadata"], job.get("spec", {}), job.get("status") or {}
    progress, plan, standing = status.get("progress", {}), plan_of(job), standing_of(job)
    metrics = progress.get("metrics", {})
    step, total = progress.get("step", 0), progress.get("totalSteps") or spec.get("steps")
    pace = glance.get("stepSeconds") or metrics.get("step_seconds")
    advances = standing.state == Phase.RUNNING and status.get("reason") != "WaitingForServers"
    return {
        "namespace": metadata["namespace"],
        "name": metadata["name"],
        "run": str(metadata.get("uid", ""))[:8],  # tells it from an earlier or later job of its name
        "created": metadata.get("creationTimestamp"),
        "algorithm": spec.get("algorithm", {}).get("name"),
        "model": spec.get("models", {}).get("actor", {}).get("path"),
        "phase": status.get("phase", Phase.PENDING),
        **standing._asdict(),
        "activity": progress.get("activity", ""),
        "step": step,
        "totalSteps": total,
        "secondsLeft": (total - step) * pace if advances and total and is_number(pace) else None,
        "reward": metrics.get("reward", metrics.get("eval/reward")),
        "loss": metrics.get("loss"),
        "sparkline": glance.get("sparkline", []),
        "restarts": status.get("restarts", 0),
        "suspend": spec.get("suspend", False),
        "devices": _devices(plan, status, standing.state, glance.get("placed") or _likely_placed(plan, status)),
    }


def plan_of(job: Mapping[str, Any]) -> Plan | None:
    return _plan(json.dumps(job.get("spec")), json.dumps((job.get("status") or {}).get("choice")))


@functools.lru_cache(maxsize=4096)
def _plan(spec: str, choice: str) -> Plan | None:
    try:
        chosen = None if choice == "null" else Choice.model_validate_json(choice)
        return make_plan(with_choice(parse_spec(json.loads(spec)), chosen))
    except ManifestError:
        return None  # the job's status says why


def group_size(job: Mapping[str, Any]) -> int | None:
    """The samples of each prompt, for lines of samples.jsonl that do not say."""
    try:
        spec = parse_spec(job["spec"])
    except ManifestError:
        return None
    if spec.algorithm.trains:
        return spec.algorithm.samples_per_prompt
    return spec.evaluation.samples_per_prompt or spec.algorithm.evaluation_samples


def _likely_placed(plan: Plan | None, status: Mapping[str, Any]) -> dict[str, int]:
    """From the status alone, which does not say how many pods are still stopping."""
    if plan and status.get("reason") == "Suspending":
        return {"trainer": plan.trainer_pods, "generation": _wanted_servers(plan, status)}
    trainers = plan.trainer_pods if plan and status.get("phase") in _HOLDING else 0
    return {"trainer": trainers, "generation": status.get("readyReplicas", 0)}


def _wanted_servers(plan: Plan, status: Mapping[str, Any]) -> int:
    return int(status.get("autoscale", {}).get("replicas", plan.generation_replicas))


def _devices(plan: Plan | None, status: Mapping[str, Any], state: str, placed: Mapping[str, int]) -> Json:
    if plan is None:
        return {"total": 0, "inUse": 0, "waitedFor": 0}
    training = placed["trainer"] * plan.devices_per_pod
    each = plan.generation.devices_each if plan.generation else 0
    serving, wanted = placed["generation"] * each, _wanted_servers(plan, status) * each
    missing = max(plan.trainer_devices - training, 0) + max(wanted - serving, 0)
    return {
        "total": plan.trainer_devices + wanted,
        "inUse": training + serving,
        "waitedFor": missing if state in _WANTING else 0,
    }


def allocation(plan: Plan, status: Mapping[str, Any]) -> Json:
    generation = plan.generation
    return {
        "trainerPods": plan.trainer_pods,
        "devicesPerPod": plan.devices_per_pod,
        "servers": _wanted_servers(plan, status),
        "generation": generation and asdict(generation) | {"devicesEach": generation.devices_each},
        "models": [
            {"name": each.name, "backend": each.backend, "calls": each.calls, "layout": asdict(each.layout)}
            for each in plan.replicas
        ],
    }
