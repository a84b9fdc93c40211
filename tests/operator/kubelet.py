"""Pod statuses as a kubelet writes them, for an API server that has no node."""

from rljob_api.protocol import Ending, Outcome, Report
from rljob_api.status import format_time


def _condition(kind, holds, since, **more):
    return {"type": kind, "status": str(holds), "lastTransitionTime": format_time(since), **more}


def _container(state, name="worker", ready=False, image_id=""):
    return {"name": name, "state": state, "ready": ready, "restartCount": 0, "image": "worker", "imageID": image_id}


def _status(phase, now, container, ready=False, containers_ready=None, changed=None, **more):
    conditions = [
        _condition("PodScheduled", True, now),
        _condition("Ready", ready, changed or now),
        _condition("ContainersReady", ready if containers_ready is None else containers_ready, changed or now),
    ]
    return {"phase": phase, "conditions": conditions, "containerStatuses": [container], **more}


def unschedulable(now, message, reason="Unschedulable"):
    return {"phase": "Pending", "conditions": [_condition("PodScheduled", False, now, reason=reason, message=message)]}


def waiting(now, reason, message=""):
    return _status("Pending", now, _container({"waiting": {"reason": reason, "message": message}}))


def running(now, address=None, ready=True, image_id="", **options):
    container = _container({"running": {"startedAt": format_time(now)}}, ready=ready, image_id=image_id)
    return _status("Running", now, container, ready, **options, **({"podIP": address} if address else {}))


def frozen(now, since):
    return running(now, ready=False, changed=since)


def on_lost_node(now, since):
    status = running(now, containers_ready=True, changed=since)
    status["conditions"][1]["status"] = "False"
    return status


def ended(now, ending=None, reason="", message="", step=None, container_reason=None, sidecar=False, **more):
    """With no `ending`, the worker left no last words."""
    code = 0 if ending == Ending.DONE else 1 if ending else 137
    state = {"exitCode": code, "reason": container_reason or "Error", "finishedAt": format_time(now)}
    if ending:
        report = None if step is None else Report(step=step, total_steps=step)
        outcome = Outcome(ending=ending, reason=reason, message=message, time=now, report=report)
        state["message"] = outcome.model_dump_json()
    phase = "Running" if sidecar else "Failed" if code else "Succeeded"
    status = _status(phase, now, _container({"terminated": state}), **more)
    if sidecar:
        status["containerStatuses"].append(_container({"running": {"startedAt": format_time(now)}}, "proxy", True))
    return status


def disrupted(status, now, reason, kind="DisruptionTarget"):
    return status | {"conditions": [*status["conditions"], _condition(kind, True, now, reason=reason, message=reason)]}
