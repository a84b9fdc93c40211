"""How a job stands, from all of its object: the phase alone leaves out a deletion, stopping pods and the servers."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rljob_api.lifecycle import WorkerId
from rljob_api.status import Phase

# The reasons of a job, or of its servers, that is getting on by itself.
_ORDINARY = ("", "Training", "Loading", "Scheduling", "Stopping", "Completed", "Suspended", "Suspending")
_ORDINARY_FOR_SERVERS = ("Ready", "ContainerCreating", *Phase)
_CHECK_THE_OPERATOR = (
    "If that lasts, check that it runs and serves this namespace: "
    "`kubectl get pods -A -l app.kubernetes.io/name=rljob`."
)
_TRAINER = re.compile(r"trainer ([0-9]+)\b")
_COMPARED_LENGTH = 200  # a message that quotes a failure may cut its end off


class Standing(NamedTuple):
    state: str  # a phase, Suspending or Deleting
    reason: str
    message: str
    troubled: bool  # someone should look


def standing_of(job: Mapping[str, Any]) -> Standing:
    metadata, status = job["metadata"], job.get("status") or {}
    phase, reason, message = status.get("phase", Phase.PENDING), status.get("reason", ""), status.get("message", "")
    state = reason if reason == "Suspending" else phase
    if "deletionTimestamp" in metadata:
        finalizers = ", ".join(metadata.get("finalizers", ()))
        return Standing("Deleting", "Deleting", f"It has been deleted, and is held by: {finalizers}.", True)
    if not status:
        return Standing(
            state, "WaitingForOperator", f"The operator has not seen this job yet. {_CHECK_THE_OPERATOR}", True
        )
    if phase in (Phase.SUCCEEDED, Phase.FAILED):
        return Standing(state, reason, message, reason not in _ORDINARY)
    if metadata.get("generation", 0) > status.get("observedGeneration", metadata.get("generation", 0)):
        message = f"The operator has not seen the last change yet, so this status is older. {_CHECK_THE_OPERATOR}"
        return Standing(state, "WaitingForOperator", message, True)
    servers = next((each for each in status.get("conditions", ()) if each["type"] == "ServersReady"), None)
    if reason in _ORDINARY and servers and servers["reason"] not in _ORDINARY_FOR_SERVERS:
        return Standing(state, servers["reason"], servers.get("message", ""), True)
    return Standing(state, reason, message, reason not in _ORDINARY)


def blamed_worker(job: Mapping[str, Any]) -> WorkerId | None:
    """The worker whose failure the job's message tells of. A deadline, say, is no worker's."""
    status, message = job.get("status") or {}, standing_of(job).message

    def is_told(failure: Mapping[str, Any]) -> bool:
        return bool(failure) and failure["message"][:_COMPARED_LENGTH] in message

    failure = status.get("lastFailure", {})
    if is_told(failure) and (named := _TRAINER.match(failure["message"])):
        return WorkerId("trainer", int(named[1]), failure["attempt"])
    for number, slot in enumerate(status.get("servers", ())):
        if is_told(slot.get("lastFailure", {})):
            return WorkerId("generation", number, slot["lastFailure"]["attempt"])
    return None
