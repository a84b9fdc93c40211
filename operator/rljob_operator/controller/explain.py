"""Why a pod waits, where the pod itself does not say: its events know of volumes, and its Workload of quotas."""

from dataclasses import dataclass, field

from rljob_api.lifecycle import Cause
from rljob_api.protocol import WorkerRole
from rljob_operator.jobs.objects.queues import GANG_KINDS
from rljob_operator.jobs.pod import CREATING, QUEUED, Pod
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import EVENTS

_CREATING_SECONDS = 20
# A queue may hold a thousand jobs for days, so each is asked about ever more rarely.
_FIRST_SECONDS, _LONGEST_SECONDS = 1, 120


@dataclass
class _Question:
    pod: Pod
    due: float
    delay: float
    answer: Cause | None = None


@dataclass
class Explanations:
    """For one job. One waiting pod of each role stands for those that wait in the same way."""

    _questions: dict[WorkerRole, _Question] = field(default_factory=dict)

    def of(self, pod: Pod) -> Cause | None:
        question = self._questions.get(pod.worker.id.role)
        is_alike = question and question.pod.worker.waiting is pod.worker.waiting
        return (question.answer if question and is_alike else None) or pod.worker.waiting

    async def look_up(self, api: AsyncKube, pods: list[Pod], in_kueue: bool, now: float) -> float | None:
        """Returns when to be called again."""
        unclear = (CREATING, QUEUED) if in_kueue else (CREATING,)
        stuck = {pod.worker.id.role: pod for pod in reversed(pods) if pod.worker.waiting in unclear}
        self._questions = {role: self._about(pod, now) for role, pod in stuck.items()}
        due = [question for question in self._questions.values() if question.due <= now]
        for question in due:
            is_queued = question.pod.worker.waiting is QUEUED
            question.delay = min(2 * question.delay, _LONGEST_SECONDS) if is_queued else question.delay
            question.due = now + question.delay
            question.answer = await (_kueues_reason if is_queued else _latest_warning)(api, question.pod)
        return now if due else min((question.due for question in self._questions.values()), default=None)

    def _about(self, pod: Pod, now: float) -> _Question:
        known = self._questions.get(pod.worker.id.role)
        if known and (known.pod.uid, known.pod.worker.waiting) == (pod.uid, pod.worker.waiting):
            return known
        delay = _FIRST_SECONDS if pod.worker.waiting is QUEUED else _CREATING_SECONDS
        return _Question(pod, (pod.worker.placed_at or now) + delay, delay)


async def _latest_warning(api: AsyncKube, pod: Pod) -> Cause | None:
    selector = f"involvedObject.uid={pod.uid},type=Warning,source=kubelet"
    events = [event async for event in api.each(EVENTS, pod.key.namespace, fieldSelector=selector)]
    if not events:
        return None
    event = max(events, key=lambda event: event.get("lastTimestamp") or "")
    message = event.get("message", "")
    missing = "not found" in message and ("secret" in message or "configmap" in message)
    return Cause("MissingSecretOrConfigMap" if missing else event.get("reason") or "ContainerCreating", message)


async def _kueues_reason(api: AsyncKube, pod: Pod) -> Cause | None:
    named = {"fieldSelector": f"metadata.name={pod.group}"}
    query = named if pod.group else {"labelSelector": f"kueue.x-k8s.io/job-uid={pod.uid}"}
    try:
        workloads = [each async for each in api.each(GANG_KINDS["kueue"], pod.key.namespace, **query)]
    except ApiError as error:
        return Cause(QUEUED.reason, f"{QUEUED.message} Its Workload cannot be read: {error}")
    conditions = {each["type"]: each for one in workloads for each in one.get("status", {}).get("conditions", ())}
    for kind in ("QuotaReserved", "Admitted"):
        if (condition := conditions.get(kind, {})).get("status") == "False" and condition.get("message"):
            return Cause(QUEUED.reason, f"Kueue has not admitted it: {condition['message']}")
    return None
