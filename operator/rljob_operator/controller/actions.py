"""Makes a job's pods, and what queues them, match a decision."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from rljob_api.lifecycle import Decision, Worker, WorkerId
from rljob_api.status import Pinned
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.requests import create, together
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.job import Blocked, Job
from rljob_operator.jobs.objects.pods import worker_pod
from rljob_operator.jobs.objects.queues import GANG_KINDS, POD_GROUP_SCHEDULERS, pod_group
from rljob_operator.jobs.pod import Pod
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.kinds import PODS

# Requests at once for one job. It also bounds how many are wasted when a quota refuses them all.
_BATCH = 8


@dataclass(frozen=True)
class Changes:
    start: list[WorkerId]
    stop: list[Pod]
    kill: list[Pod]
    force: list[Pod]
    end_sidecars: list[Pod]
    release: set[int]  # attempts whose place in a queue is given up

    @classmethod
    def between(cls, pods: list[Pod], decision: Decision, released: set[int]) -> "Changes":
        existing = {pod.worker.id: pod for pod in pods}
        unwanted = [pod for worker, pod in existing.items() if worker not in decision.workers]
        unwanted = [pod for pod in unwanted if pod.worker.kill_at is None]
        return cls(
            start=sorted(decision.workers - existing.keys(), key=lambda worker: (worker.role != "trainer", worker)),
            stop=[pod for pod in unwanted if pod.worker.id not in decision.frozen],
            kill=[pod for pod in unwanted if pod.worker.id in decision.frozen],
            force=[pod for worker, pod in existing.items() if worker in decision.abandoned and not pod.forced],
            end_sidecars=[pod for worker, pod in existing.items() if worker in decision.workers and pod.lingering],
            release=_finished_gangs(pods, decision) - released,
        )

    def __bool__(self) -> bool:
        return any(vars(self).values())


def _finished_gangs(pods: list[Pod], decision: Decision) -> set[int]:
    """The attempts that are over and have no trainer still running."""
    status = decision.status
    scheduler = status.pinned.scheduler if status.pinned else "none"
    if scheduler not in GANG_KINDS:
        return set()
    trainers = [pod.worker for pod in pods if pod.worker.id.role == "trainer"]
    known = {status.attempt - 1, status.attempt, *(worker.id.attempt for worker in trainers)}
    if scheduler == "kueue":
        known = _never_finished_by_kueue(trainers, decision)
    running = {
        worker.id.attempt for worker in trainers if worker.ended_at is None and worker.id not in decision.abandoned
    }
    return {attempt for attempt in known - running if 0 <= attempt < status.attempt + status.finished}


def _never_finished_by_kueue(trainers: list[Worker], decision: Decision) -> set[int]:
    """It finishes a gang once every pod's phase is final. Deleting the Workload before that deletes the logs too.

    A deleted pod that has no node is made final by Kubernetes within half a minute; one on a dead node is not.
    """
    with_logs = {worker.id.attempt for worker in trainers if worker.kill_at is None}
    unplaced = {worker.id.attempt for worker in trainers if worker.placed_at is None} - with_logs
    return unplaced | {worker.id.attempt for worker in trainers if worker.id in decision.abandoned}


class Executor:
    def __init__(self, api: AsyncKube, cache: Cache, config: Config) -> None:
        self._api, self._cache, self._config = api, cache, config

    async def remove(self, job: Job, changes: Changes) -> None:
        steps: list[tuple[Callable[[Job, Pod], Awaitable[None]], Pod]] = [
            *((self._stop, pod) for pod in changes.stop),
            *((partial(self._stop, gracePeriodSeconds=1), pod) for pod in changes.kill),
            *((partial(self._stop, gracePeriodSeconds=0), pod) for pod in changes.force),
            *((self._end_sidecars, pod) for pod in changes.end_sidecars),
        ]
        for start in range(0, len(steps), _BATCH):
            await together(step(job, pod) for step, pod in steps[start : start + _BATCH])

    async def start(self, job: Job, pinned: Pinned, workers: list[WorkerId]) -> None:
        """All are made together and wait for each other inside. Raises Blocked."""
        if workers and workers[0].role == "trainer" and pinned.scheduler in POD_GROUP_SCHEDULERS:
            trainer = worker_pod(job, pinned, workers[0], self._config)
            group = pod_group(job, pinned.scheduler, workers[0].attempt, trainer, self._config.scheduling)
            await create(self._api, group)
        for start in range(0, len(workers), _BATCH):
            await together(self._start(job, pinned, worker) for worker in workers[start : start + _BATCH])

    async def release(self, namespace: str, scheduler: str, gang: str) -> None:
        await self._api.delete(GANG_KINDS[scheduler], namespace, gang)

    async def _start(self, job: Job, pinned: Pinned, worker: WorkerId) -> None:
        name = job.names.pod(worker)
        body = await create(self._api, worker_pod(job, pinned, worker, self._config))
        body = body or await self._api.get(PODS, job.names.namespace, name)
        owners = body["metadata"].get("ownerReferences", ()) if body else ()
        if not body or job.uid not in (owner["uid"] for owner in owners):
            raise Blocked("NameTaken", f"The pod {name} is not this job's. Waiting until it is gone.")
        self._cache.put_pod(job.key, body)

    async def _stop(self, job: Job, pod: Pod, **options: int) -> None:
        if body := await self._api.delete(PODS, job.names.namespace, pod.name, pod.uid, **options):
            self._cache.put_pod(job.key, body)

    async def _end_sidecars(self, job: Job, pod: Pod) -> None:
        """Past this deadline the kubelet stops all containers, but keeps the pod and its logs."""
        patch = {"metadata": {"uid": pod.uid}, "spec": {"activeDeadlineSeconds": 1}}
        self._cache.put_pod(job.key, await self._api.request("PATCH", PODS.path(job.names.namespace, pod.name), patch))
