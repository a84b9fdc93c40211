"""Where the recent steps' time went, and what that says about the number of generation servers."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rljob_api.plan import Plan
from rljob_operator.jobs.curves import STEP_PARTS
from rljob_operator.jobs.history import Json

_WORTH_MORE_SERVERS = 0.15
_SERVERS_TO_SPARE = 0.03


def step_time(curves: Mapping[str, Any], plan: Plan | None, max_staleness: int) -> Json | None:
    """Every mean is over the same steps: one that had no update spent no time on it."""
    recent = curves["recent"]
    means = {name: fmean([times.get(name, 0) for times in recent] or [0]) for name in ("step_seconds", *STEP_PARTS)}
    total = means["step_seconds"]
    if total <= 0:
        return None
    parts = {label: means[name] for name, label in STEP_PARTS.items() if means[name]}
    parts["Other"] = max(total - sum(parts.values()), 0)
    return {
        "seconds": total,
        "steps": len(recent),
        "parts": [{"label": label, "seconds": seconds} for label, seconds in parts.items()],
        "advice": _advice(means["time/rollouts"] / total, plan, max_staleness) if plan and plan.generation else None,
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
    if plan.generation and plan.generation.autoscaling:
        return f"The trainer waits for rollouts for {share}. The fleet sizes itself, and the events say how."
    if waiting >= _WORTH_MORE_SERVERS:
        ahead = "" if max_staleness else " With a maxStaleness of 1, generation would also run during training."
        return f"More generation servers should help: the trainer waits for rollouts for {share}.{ahead}"
    spare = " Fewer may do." if waiting < _SERVERS_TO_SPARE and plan.generation_replicas > 1 else ""
    return f"More generation servers would not help: the trainer waits for only {share}.{spare}"
