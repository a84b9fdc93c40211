"""Why a pod ended or is about to, and whether the job is to blame."""

from pydantic_core import from_json

from rljob_api.lifecycle import Cause
from rljob_api.protocol import Ending, Outcome
from rljob_api.status import parse_time
from rljob_operator.kube.kinds import Object

# A kubelet that turns a pod away, or shuts down, is no fault of the job's.
_NODE_FAULTS = (
    "OutOf",
    "NodeAffinity",
    "NodeShutdown",
    "TaintToleration",
    "Terminated",
    "TopologyAffinityError",
    "UnexpectedAdmissionError",
)
_UNDER_PRESSURE = "The node had condition"  # how it turns one away while it is short of disk, memory or processes


def outcome_of(
    body: Object,
    conditions: dict[str, Object],
    terminated: Object | None,
    ended_at: float | None,
    waiting: Cause | None,
) -> Outcome | None:
    metadata = body["metadata"]
    own = None if ended_at is None else _own_ending(body.get("status", {}), terminated, ended_at)
    if (own and own.ending is Ending.DONE) or (own is None and "deletionTimestamp" not in metadata):
        return own
    disruption = _by_kubernetes(conditions) or _by_kueue(conditions, waiting) or _by_deletion(metadata)
    if disruption is None:
        return own
    # The kubelet stamps its own evictions only once the containers have ended.
    by_kubelet = conditions.get("DisruptionTarget", {}).get("reason") == "TerminationByKubelet"
    came_first = ended_at is None or "nodeName" not in body["spec"] or disruption.time <= ended_at or by_kubelet
    return disruption.model_copy(update={"report": own and own.report}) if came_first else own


def time_of(source: Object, field: str) -> int | None:
    return parse_time(source[field]) if source.get(field) else None


def _own_ending(status: Object, terminated: Object | None, ended_at: float) -> Outcome:
    own = _last_words(terminated or {})
    time, report = (own.time or ended_at, own.report) if own else (ended_at, None)
    reason = status.get("reason", "")
    if own and own.ending in (Ending.DONE, Ending.FAILED):
        return own.model_copy(update={"time": time})
    if reason:
        # Without a disruption condition, an eviction means that the pod outgrew its own limits.
        message = status.get("message", "")
        ending = Ending.PREEMPTED if reason.startswith(_NODE_FAULTS) or _UNDER_PRESSURE in message else Ending.RETRY
        return Outcome(ending=ending, reason=reason, message=message, time=time, report=report)
    if terminated and terminated.get("reason") == "OOMKilled":
        message = "ran out of memory. Raise the pod's memory limit, or lower maxTokensPerMicroBatch."
        return Outcome(ending=Ending.RETRY, reason="OOMKilled", message=message, time=time, report=report)
    if own:
        return own.model_copy(update={"time": time})
    if terminated and terminated.get("reason") == "StartError":
        return Outcome(ending=Ending.RETRY, reason="StartError", message=terminated.get("message", ""), time=time)
    for container in status.get("initContainerStatuses", ()):
        if not terminated and (code := container.get("state", {}).get("terminated", {}).get("exitCode")):
            message = f"its init container {container['name']} ended with exit code {code}."
            return Outcome(ending=Ending.RETRY, reason="InitContainerFailed", message=message, time=time)
    code = f" with exit code {terminated.get('exitCode')}" if terminated else ""
    return Outcome(ending=Ending.RETRY, reason="Killed", message=f"ended{code} without saying why.", time=time)


def _last_words(terminated: Object) -> Outcome | None:
    """A pod's containers share 12 KiB, so among many of them the kubelet cuts off the end."""
    text = terminated.get("message", "")
    # The last value may have lost some of its digits.
    for kept in (text, text.rpartition(",")[0]):
        try:
            return Outcome.model_validate(from_json(kept, allow_partial=kept is not text and "trailing-strings"))
        except ValueError:
            continue
    return None


def _by_kubernetes(conditions: dict[str, Object]) -> Outcome | None:
    condition = conditions.get("DisruptionTarget", {})
    if condition.get("status") != "True":
        return None
    reason = "Preempted" if "Preempt" in condition.get("reason", "") else "Evicted"
    return _told_by(condition, Ending.PREEMPTED, reason, condition.get("message", ""))


def _by_kueue(conditions: dict[str, Object], waiting: Cause | None) -> Outcome | None:
    """Each attempt is a new Workload, so what Kueue would hold against the old one must count here."""
    condition = conditions.get("TerminationTarget", {})
    if condition.get("status") != "True":
        return None
    reason, message = condition.get("reason", ""), condition.get("message", "")
    if "Deactivated" in reason:
        message = f"was stopped by Kueue, which will not admit it again: {message}"
        return _told_by(condition, Ending.FAILED, "Deactivated", message)
    if "PodsReadyTimeout" in reason:
        message = f"was stopped by Kueue: {message}." + (f" {waiting.reason}: {waiting.message}" if waiting else "")
        return _told_by(condition, Ending.RETRY, "PodsReadyTimeout", message)
    return _told_by(condition, Ending.PREEMPTED, "Preempted", message)


def _by_deletion(metadata: Object) -> Outcome | None:
    if (kill_at := time_of(metadata, "deletionTimestamp")) is None:
        return None
    time = kill_at - metadata.get("deletionGracePeriodSeconds", 0)
    return Outcome(ending=Ending.PREEMPTED, reason="Deleted", message="its pod was deleted.", time=time)


def _told_by(condition: Object, ending: Ending, reason: str, message: str) -> Outcome:
    return Outcome(ending=ending, reason=reason, message=message, time=time_of(condition, "lastTransitionTime") or 0)
