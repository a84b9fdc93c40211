"""Queues and gang schedulers. The gang is one attempt's trainers; generation servers queue one by one."""

from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from rljob_api.lifecycle import WorkerId
from rljob_operator.jobs.config import Scheduling
from rljob_operator.jobs.job import Blocked, Job
from rljob_operator.jobs.names import KUEUE_GROUP_LABEL
from rljob_operator.kube.kinds import Kind, Object

# What stands for a gang. Kueue makes its own, from the pods' marks.
GANG_KINDS = {
    "kueue": Kind("kueue.x-k8s.io/v1beta2", "workloads"),
    "volcano": Kind("scheduling.volcano.sh/v1beta1", "podgroups"),
    "scheduler-plugins": Kind("scheduling.x-k8s.io/v1alpha1", "podgroups"),
}
POD_GROUP_SCHEDULERS = ("volcano", "scheduler-plugins")
_KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def choose_scheduler(job: Job, config: Scheduling) -> str:
    wanted = job.spec.scheduling
    is_labelled = _KUEUE_QUEUE_LABEL in job.labels and "kueue" in config.enabled
    scheduler = wanted.scheduler or ("kueue" if is_labelled else config.default)
    if scheduler not in ("none", *config.enabled):
        problem = f"scheduler: {scheduler} is not enabled here. Add it to the chart's scheduling.enabled."
    elif scheduler == "kueue" and not _queue(job, scheduler, config):
        problem = "queue: is required with kueue. Name a LocalQueue in the job's namespace."
    elif scheduler not in ("kueue", "volcano") and wanted.queue:
        problem = f"queue: the scheduler is {scheduler}, which has no queues. Set scheduler to kueue or volcano."
    else:
        return scheduler
    raise Blocked("InvalidSpec", f"spec.scheduling.{problem}", fatal=True)


def _queue(job: Job, scheduler: str, config: Scheduling) -> str | None:
    """Kueue's users name a queue with its label, on every kind of job."""
    labelled = job.labels.get(_KUEUE_QUEUE_LABEL) if scheduler == "kueue" else None
    return job.spec.scheduling.queue or labelled or config.queue or None


def may_request_disk(job: Job, scheduler: str) -> bool:
    """Kueue never admits a pod that requests something for which its queue has no quota."""
    return scheduler != "kueue" and _KUEUE_QUEUE_LABEL not in job.labels


def pod_marks(job: Job, scheduler: str, worker: WorkerId, config: Scheduling) -> Object:
    """A pod template that puts the worker in its queue."""
    gang = job.names.gang(worker.attempt) if worker.role == "trainer" else None
    queue = _queue(job, scheduler, config)
    labels: dict[str, str | None] = {}
    annotations: dict[str, str | None] = {}
    if scheduler == "kueue":
        labels = {_KUEUE_QUEUE_LABEL: queue, KUEUE_GROUP_LABEL: gang}
        if gang:
            annotations["kueue.x-k8s.io/pod-group-total-count"] = str(job.plan.trainer_pods)
            # We never replace one pod of a gang, so Kueue must not hold the quota for that.
            annotations["kueue.x-k8s.io/retriable-in-group"] = "false"
    elif scheduler == "volcano":
        annotations = {"scheduling.k8s.io/group-name": gang} if gang else {"scheduling.volcano.sh/queue-name": queue}
    elif scheduler == "scheduler-plugins":
        labels = {"scheduling.x-k8s.io/pod-group": gang}
    spec = {
        "schedulerName": next((name for kind, name in config.scheduler_names.items() if kind == scheduler), None),
        "priorityClassName": job.spec.scheduling.priority_class_name,
    }
    marks = {"labels": labels, "annotations": annotations}
    return {"metadata": marks, "spec": {field: value for field, value in spec.items() if value}}


def pod_group(job: Job, scheduler: str, attempt: int, trainer: Object, config: Scheduling) -> Object:
    needs: dict[str, Decimal] = {}
    for container in trainer["spec"]["containers"]:
        resources = container.get("resources", {})
        for name, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
            try:
                needs[name] = needs.get(name, Decimal(0)) + parse_quantity(amount or 0) * job.plan.trainer_pods
            except ValueError:
                message = f"spec.trainer.template: {name}: `{amount}` is not a quantity. Write one such as 500m or 8Gi."
                raise Blocked("InvalidPod", message, fatal=True) from None
    spec = {"minMember": job.plan.trainer_pods, "minResources": {name: f"{need:f}" for name, need in needs.items()}}
    if scheduler == "volcano":
        queue, priority = _queue(job, scheduler, config), trainer["spec"].get("priorityClassName")
        spec |= {field: value for field, value in (("queue", queue), ("priorityClassName", priority)) if value}
    metadata = job.names.metadata(job.names.gang(attempt))
    return {"apiVersion": GANG_KINDS[scheduler].api_version, "kind": "PodGroup", "metadata": metadata, "spec": spec}
