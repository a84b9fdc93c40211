"""What is said about a job, in the dashboard and by `rljob list` alike."""

import functools
import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rljob_api.errors import ManifestError
from rljob_api.plan import Plan, make_plan
from rljob_api.status import Phase
from rljob_api.validation import parse_spec
from rljob_operator.dashboard.curves import is_number
from rljob_operator.dashboard.history import Json

# The reasons of a job that is getting on by itself.
_ORDINARY = ("", "Training", "Loading", "Scheduling", "Stopping", "Completed", "Suspended", "Suspending")
_HOLDING = (Phase.STARTING, Phase.RUNNING)
_WAITING = (Phase.PENDING, Phase.RESTARTING)
# The times of a step that do not overlap.
_PARTS = {
    "rollouts": "Waiting for rollouts",
    "data": "Reading data",
    "rew_inf": "Reward models",
    "prepare": "Log-probabilities and advantages",
    "actor_train": "Actor update",
    "critic_train": "Critic update",
    "publish": "Publishing weights",
}
_RECENT_POINTS = 20
_WORTH_MORE_SERVERS = 0.15
_SERVERS_TO_SPARE = 0.03


def summarize(job: Mapping[str, Any], glance: Mapping[str, Any]) -> Json:
    metadata, spec, status = job["metadata"], job.get("spec", {}), job.get("status") or {}
    progress, plan = status.get("progress", {}), plan_of(job)
    phase, metrics = status.get("phase", Phase.PENDING), progress.get("metrics", {})
    step, total = progress.get("step", 0), progress.get("totalSteps") or spec.get("steps")
    pace = glance.get("stepSeconds") or metrics.get("step_seconds")
    return {
        "namespace": metadata["namespace"],
        "name": metadata["name"],
        "created": metadata.get("creationTimestamp"),
        "algorithm": spec.get("algorithm", {}).get("name"),
        "model": spec.get("models", {}).get("actor", {}).get("path"),
        "phase": phase,
        "reason": status.get("reason", ""),
        "message": status.get("message", "") if status else "The operator has not seen this job yet.",
        "troubled": status.get("reason", "") not in _ORDINARY,
        "activity": progress.get("activity", ""),
        "step": step,
        "totalSteps": total,
        "secondsLeft": (total - step) * pace if phase == Phase.RUNNING and total and is_number(pace) else None,
        "reward": metrics.get("reward", metrics.get("eval/reward")),
        "loss": metrics.get("loss"),
        "sparkline": glance.get("sparkline", []),
        "restarts": status.get("restarts", 0),
        "suspend": spec.get("suspend", False),
        "devices": _devices(plan, phase, status.get("readyReplicas", 0)),
    }


def plan_of(job: Mapping[str, Any]) -> Plan | None:
    return _plan(json.dumps(job.get("spec")))


@functools.lru_cache(maxsize=4096)
def _plan(spec: str) -> Plan | None:
    try:
        return make_plan(parse_spec(json.loads(spec)))
    except ManifestError:
        return None  # the job's status says why


def _devices(plan: Plan | None, phase: str, ready_servers: int) -> Json:
    if plan is None:
        return {"total": 0, "inUse": 0, "waitedFor": 0}
    total = plan.trainer_devices + plan.generation_devices
    serving = min(ready_servers * plan.generation.devices_each, plan.generation_devices) if plan.generation else 0
    in_use = serving + (plan.trainer_devices if phase in _HOLDING else 0)
    return {"total": total, "inUse": in_use, "waitedFor": total - in_use if phase in (*_HOLDING, *_WAITING) else 0}


def allocation(plan: Plan) -> Json:
    generation = plan.generation
    return {
        "trainerPods": plan.trainer_pods,
        "devicesPerPod": plan.devices_per_pod,
        "servers": plan.generation_replicas,
        "generation": generation and asdict(generation) | {"devicesEach": generation.devices_each},
        "models": [
            {"name": each.name, "backend": each.backend, "calls": each.calls, "layout": asdict(each.layout)}
            for each in plan.replicas
        ],
    }


def step_time(curves: Mapping[str, Any], plan: Plan | None, max_staleness: int) -> Json | None:
    """Where the recent steps' time went, and what that says about the number of generation servers."""

    def recent(name: str) -> float:
        means = curves["series"].get(name, {}).get("mean", [])[-_RECENT_POINTS:]
        return statistics.fmean([mean for mean in means if mean is not None] or [0])

    total = recent("step_seconds")
    if total <= 0:
        return None
    parts = {label: seconds for name, label in _PARTS.items() if (seconds := recent(f"time/{name}"))}
    parts["Other"] = max(total - sum(parts.values()), 0)
    waiting = recent("time/rollouts") / total
    return {
        "seconds": total,
        "parts": [{"label": label, "seconds": seconds} for label, seconds in parts.items()],
        "advice": _advice(waiting, plan, max_staleness) if plan and plan.generation else None,
    }


def _advice(waiting: float, plan: Plan, max_staleness: int) -> str:
    share = f"{waiting:.0%} of a step"
    if not plan.generation_replicas:
        if waiting < 2 * _WORTH_MORE_SERVERS:
            return f"Generation servers would gain little: generating and scoring take {share}."
        return (
            f"Generation servers could help: generating and scoring take {share}, on the trainer's own devices. "
            "With a decoupled allocation and a maxStaleness of 1 they would run beside training."
        )
    if waiting >= _WORTH_MORE_SERVERS:
        ahead = "" if max_staleness else " With a maxStaleness of 1, generation would also run during training."
        return f"More generation servers should help: the trainer waits for rollouts for {share}.{ahead}"
    spare = " Fewer may do." if waiting < _SERVERS_TO_SPARE and plan.generation_replicas > 1 else ""
    return f"More generation servers would not help: the trainer waits for only {share}.{spare}"
