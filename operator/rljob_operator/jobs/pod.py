"""Reads a pod: which worker it is, and how that worker is doing. Our container decides, never a sidecar."""

from dataclasses import dataclass

from rljob_api.lifecycle import Cause, Worker, WorkerId
from rljob_api.spec.pods import WORKER_CONTAINER
from rljob_api.status import parse_time
from rljob_operator.jobs.endings import outcome_of, time_of
from rljob_operator.jobs.names import ATTEMPT_LABEL, INDEX_LABEL, JOB_LABEL, KUEUE_GROUP_LABEL, ROLE_LABEL, Key
from rljob_operator.kube.kinds import Object

CREATING = Cause("ContainerCreating", "Its image is being pulled and its volumes mounted.")
QUEUED = Cause("Queued", "Waiting for its turn in the queue.")
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")


@dataclass(frozen=True, slots=True)
class Pod:
    """The little that is kept of each of thousands of pods."""

    key: Key  # of the job that its label names
    name: str
    uid: str
    version: int
    owner_uid: str  # empty if it has no owner, or is no worker
    worker: Worker
    address: str
    image_id: str
    forced: bool  # already deleted without a grace period: only a finalizer holds it
    lingering: bool  # our container has ended, but a sidecar holds on to the pod's devices
    group: str | None  # Kueue's, which is also the name of its Workload
    held: bool  # it is deleted, but a finalizer keeps it

    @property
    def reachable(self) -> bool:
        """An ended pod's address may be another pod's by now."""
        return bool(self.address) and self.worker.up and self.worker.ended_at is None

    @classmethod
    def read(cls, body: Object) -> "Pod":
        metadata, status = body["metadata"], body.get("status", {})
        labels = metadata.get("labels", {})
        containers = status.get("containerStatuses", ())
        main: Object = next((each for each in containers if each["name"] == WORKER_CONTAINER), {})
        sidecar_runs = any("running" in each.get("state", {}) for each in containers)
        told_to_end = body["spec"].get("activeDeadlineSeconds") == 1
        identity = _identity(labels)
        owners = metadata.get("ownerReferences", ()) if identity else ()
        return cls(
            key=Key(metadata["namespace"], labels.get(JOB_LABEL, "")),
            name=metadata["name"],
            uid=metadata["uid"],
            version=int(metadata["resourceVersion"]),
            owner_uid=next((owner["uid"] for owner in owners if owner.get("controller")), ""),
            worker=_worker(identity or WorkerId("trainer", 0, 0), body, main),
            address=status.get("podIP", ""),
            image_id=main.get("imageID", ""),
            forced=metadata.get("deletionGracePeriodSeconds") == 0,
            lingering="terminated" in main.get("state", {}) and sidecar_runs and not told_to_end,
            group=labels.get(KUEUE_GROUP_LABEL),
            held="deletionTimestamp" in metadata and bool(metadata.get("finalizers")),
        )


def _identity(labels: dict[str, str]) -> WorkerId | None:
    role, index, attempt = (labels.get(label, "") for label in (ROLE_LABEL, INDEX_LABEL, ATTEMPT_LABEL))
    if role not in ("trainer", "generation") or not (index.isdecimal() and attempt.isdecimal()):
        return None
    return WorkerId("trainer" if role == "trainer" else "generation", int(index), int(attempt))


def _worker(identity: WorkerId, body: Object, main: Object) -> Worker:
    metadata, status = body["metadata"], body.get("status", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    kill_at, placed = time_of(metadata, "deletionTimestamp"), "nodeName" in body["spec"]
    terminated = main.get("state", {}).get("terminated")
    ended_at = None
    if terminated or status.get("phase") in ("Failed", "Succeeded") or (kill_at is not None and not placed):
        times = [time_of(condition, "lastTransitionTime") or 0 for condition in conditions.values()]
        ended_at = time_of(terminated or {}, "finishedAt") or max([*times, parse_time(metadata["creationTimestamp"])])
    up, silent_since = _answers(body, main, conditions)
    waiting = None if up else _waiting(status, conditions.get("PodScheduled", {}))
    outcome = outcome_of(body, conditions, terminated, ended_at, waiting)
    return Worker(
        id=identity,
        placed_at=time_of(conditions.get("PodScheduled", {}), "lastTransitionTime") if placed else None,
        node=body["spec"].get("nodeName", ""),
        up=up,
        silent_since=silent_since,
        kill_at=kill_at,
        ended_at=ended_at,
        outcome=outcome,
        waiting=None if outcome else waiting,
    )


def _answers(body: Object, main: Object, conditions: dict[str, Object]) -> tuple[bool, float | None]:
    """The kubelet's readiness probe tells: it needs no route from the operator, and its times are stored."""
    started = time_of(main.get("state", {}).get("running", {}), "startedAt")
    if started is None:
        return False, None
    ready = conditions.get("Ready", {})
    changed = time_of(ready, "lastTransitionTime") or 0
    # When a node is lost, only Ready turns false: nobody is left to update the containers.
    containers_ready = conditions.get("ContainersReady", {}).get("status") == "True"
    node_lost = ready.get("status") == "False" and containers_ready and not body["spec"].get("readinessGates")
    if main.get("ready") and not node_lost:
        return True, None
    return (True, changed) if node_lost or changed > started else (False, None)


def _waiting(status: Object, scheduled: Object) -> Cause | None:
    if scheduled.get("status") == "False":
        message = scheduled.get("message", "")
        if scheduled.get("reason") == "SchedulingGated":
            return QUEUED
        return Cause("ClaimNotBound" if "persistentvolumeclaim" in message.lower() else "Unschedulable", message)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason", ""), waiting.get("message", "")
        if reason in _PULL_ERRORS:
            return Cause("ImagePullFailed", f"Cannot pull the image {container.get('image')}. {message}")
        if reason == "CreateContainerConfigError" and ("not found" in message or "couldn't find key" in message):
            return Cause("MissingSecretOrConfigMap", message)
        if reason:
            return CREATING if reason in ("ContainerCreating", "PodInitializing") else Cause(reason, message)
    return None
