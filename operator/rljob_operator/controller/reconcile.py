"""One look at one job: decide, store the status, then act.

The cache is enough to find that nothing needs doing, and to report progress. Whatever starts, stops or counts
something is decided again on a fresh read, so a stale cache can delay a job but never harm it.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rljob_api.lifecycle import Cause, Decision, Obstacle, Worker, WorkerId, decide, refuse
from rljob_api.protocol import Report
from rljob_api.status import JobStatus, Phase, Pinned
from rljob_operator.controller.actions import Changes, Executor
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.events import announce, record
from rljob_operator.controller.explain import Explanations
from rljob_operator.controller.images import pin_digests
from rljob_operator.controller.prepare import Preparer
from rljob_operator.controller.restore import Restorer
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.job import Blocked, Job
from rljob_operator.jobs.names import JOB_LABEL, ROLE_LABEL, UID_LABEL, Key
from rljob_operator.jobs.objects.storage import output_uri
from rljob_operator.jobs.pod import Pod
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.kinds import JOBS, PODS

_MAX_RETRY_SECONDS = 30


@dataclass
class Memory:
    """What is remembered of a job between looks. Losing it costs only some requests."""

    uid: str
    obstacle: Obstacle | None = None
    retry_at: float = 0.0  # of what the obstacle stopped
    delay: float = 0.0
    released: set[int] = field(default_factory=set)
    intact: bool = False  # all that it owns was in place at the last check
    published: bool = False  # its Services have been made
    reports: dict[WorkerId, Report] = field(default_factory=dict)
    explanations: Explanations = field(default_factory=Explanations)

    def block(self, obstacle: Obstacle, now: float) -> None:
        self.obstacle, self.delay = obstacle, min(2 * self.delay or 1, _MAX_RETRY_SECONDS)
        self.retry_at = now + self.delay

    def unblock(self) -> None:
        self.obstacle, self.retry_at, self.delay = None, 0.0, 0.0


@dataclass(frozen=True)
class Look:
    """A decision, with the very job and pods that it was made on."""

    job: Job
    pods: list[Pod]
    memory: Memory
    decision: Decision
    changes: Changes
    live: list[Pod]  # those that run, or are about to
    restores: bool  # what the job owns is due for a check
    waits: bool  # for the time to try again what an obstacle stopped

    @property
    def matters(self) -> bool:
        old, new = self.job.status, self.decision.status
        counted = ("attempt", "attempt_start_time", "finished", "servers")
        return bool(self.changes) or self.decision.expired or any(getattr(old, f) != getattr(new, f) for f in counted)


class Reconciler:
    def __init__(
        self, api: AsyncKube, cache: Cache, config: Config, key: bytes, clock: Callable[[], float] = time.time
    ):
        self._api, self._cache, self._config, self._clock = api, cache, config, clock
        self._preparer, self._executor = Preparer(api, cache, config, key), Executor(api, cache, config)
        self._restorer = Restorer(api, config, key)
        self.memories: dict[Key, Memory] = {}

    async def reconcile(self, key: Key) -> float | None:
        """Returns when the job needs the next look, if nothing happens before."""
        look = await self._look(key)
        # Before its first start a job has no pods, and the status write fails if the job itself is stale.
        if look and look.matters and (look.job.status.pinned or look.decision.expired):
            await self.refresh(key)
            look = await self._look(key)
        if look is None:
            await self._forget(key)
            return None
        job, decision = look.job, look.decision
        if decision.status != job.status:
            await self._store(job, decision.status)
        try:
            wake_at = await self._act(look)
        finally:
            await announce(self._api, job, decision.status)
        return min(filter(None, (decision.wake_at, wake_at)), default=None)

    async def refresh(self, key: Key) -> None:
        """Reads the job and its pods from the API server's storage into the cache."""
        known = {*self._cache.pods.get(key, ()), *([self._cache.jobs[key].uid] if key in self._cache.jobs else [])}
        if job := await self._api.get(JOBS, *key):
            self._cache.put_job(job)
            known.discard(job["metadata"]["uid"])
        async for pod in self._api.each(PODS, key.namespace, labelSelector=f"{JOB_LABEL}={key.name}"):
            self._cache.put_pod(key, pod)
            known.discard(pod["metadata"]["uid"])
        for uid in known:
            self._cache.remove(key, uid)

    async def _look(self, key: Key) -> Look | None:
        job = self._cache.jobs.get(key)
        if job is None or job.deleting:
            return None
        if key not in self.memories or self.memories[key].uid != job.uid:
            self.memories[key] = Memory(job.uid)
        memory, pods, now = self.memories[key], self._cache.pods_of(job), self._clock()
        decision = await self._decide(job, pods, memory)
        changes = Changes.between(pods, decision, memory.released)
        # What was refused is not asked for again at every look.
        status = decision.status
        unprepared = status.phase is Phase.PENDING and status.attempt_start_time is None
        live = [pod for pod in pods if pod.worker.id in decision.workers and pod.worker.ended_at is None]
        unpublished = not memory.published and any(pod.worker.placed_at is not None for pod in live)
        # At the first start all has only just been made.
        owns = job.status.pinned is not None and not status.finished and not isinstance(job.definition.parsed, Cause)
        restores = owns and (bool(changes.start) or unpublished or not memory.intact)
        waits = bool(changes.start or unprepared or restores) and now < memory.retry_at
        changes = replace(changes, start=[]) if waits else changes
        return Look(job, pods, memory, decision, changes, live, restores and not waits, waits)

    async def _decide(self, job: Job, pods: list[Pod], memory: Memory) -> Decision:
        status = job.status.model_copy(update={"observed_generation": job.definition.generation})
        workers = [self._worker(pod, memory) for pod in pods]
        if isinstance(cause := job.definition.parsed, Cause):
            ttl = job.definition.written.get("ttlSecondsAfterFinished")
            return refuse(ttl, status, workers, self._clock(), cause)
        status.selector = f"{UID_LABEL}={job.uid},{ROLE_LABEL}=generation"
        status.pinned = status.pinned and pin_digests(status.pinned, pods)

        def decide_with(obstacle: Obstacle | None) -> Decision:
            state = job.spec, job.plan, status, workers, self._clock()
            refusal, retry = job.definition.refusal, self._config.retry_seconds
            return decide(*state, obstacle=obstacle, refusal=refusal, retry_seconds=retry)

        if status.attempt_start_time is not None:
            return decide_with(memory.obstacle)
        decision = decide_with(None)
        # The plan of a chosen allocation may need more than that of the attempt which chose it.
        newly_chosen = status.choice is not None and status.choice.first_attempt == status.attempt
        if decision.status.attempt_start_time is None or (status.pinned and not newly_chosen):
            return decision
        # The first attempt would start now, so what it needs is checked and made first.
        if self._clock() >= memory.retry_at:
            try:
                decision.status.pinned = await self._preparer.prepare(job)
                decision.status.output_uri = output_uri(job)
                memory.intact = True
                memory.unblock()
                return decision
            except Blocked as blocked:
                memory.block(blocked.obstacle, self._clock())
        return decide_with(memory.obstacle)

    def _worker(self, pod: Pod, memory: Memory) -> Worker:
        return replace(pod.worker, report=memory.reports.get(pod.worker.id), waiting=memory.explanations.of(pod))

    async def _store(self, job: Job, status: JobStatus) -> None:
        """Fails with a conflict if the job has changed since it was read."""
        names = job.names
        metadata = {"name": names.name, "uid": names.uid, "resourceVersion": str(job.version)}
        body = {"apiVersion": JOBS.api_version, "kind": names.reference["kind"], "metadata": metadata}
        path = JOBS.path(names.namespace, names.name, "status")
        self._cache.put_job(await self._api.request("PUT", path, body | {"status": status.as_json()}))

    async def _act(self, look: Look) -> float | None:
        job, memory, changes, status = look.job, look.memory, look.changes, look.decision.status
        before = memory.obstacle
        await self._executor.remove(job, changes)
        if look.decision.expired:
            await self._api.delete(JOBS, *job.key, job.uid)
        try:
            if status.pinned:
                for attempt in changes.release:
                    await self._executor.release(job.names.namespace, status.pinned.scheduler, job.names.gang(attempt))
                    memory.released.add(attempt)
                if look.restores:
                    await self._restore(look, status.pinned)
                await self._executor.start(job, status.pinned, changes.start)
            if not look.waits:
                memory.unblock()
        except Blocked as blocked:
            # Once its pods were accepted, it is the chart or the cluster that has changed, and can change back.
            first = status.choice.first_attempt if status.choice else 0
            is_new = status.phase is Phase.PENDING and status.attempt <= first
            memory.block(blocked.obstacle if is_new else Obstacle(blocked.obstacle.cause), self._clock())
        if memory.obstacle != before:
            return self._clock()
        in_kueue = status.pinned is not None and status.pinned.scheduler == "kueue"
        explain_at = await memory.explanations.look_up(self._api, look.pods, in_kueue, self._clock())
        return min(filter(None, (memory.retry_at, explain_at)), default=None)

    async def _restore(self, look: Look, pinned: Pinned) -> None:
        memory = look.memory
        memory.intact = False
        try:
            await self._restorer.restore(look.job, pinned, look.live, memory.published)
        except Blocked as blocked:
            # The status of a job that trains on has no place for it.
            if blocked.obstacle != memory.obstacle:
                await record(self._api, look.job, blocked.obstacle.cause)
            raise
        memory.intact, memory.published = True, any(pod.worker.placed_at is not None for pod in look.live)

    async def _forget(self, key: Key) -> None:
        """Owner references remove what a deleted job has made. Only Kueue must be told to let go of its pods."""
        self.memories.pop(key, None)
        held = {pod.group for pod in self._cache.pods.get(key, {}).values() if pod.group and pod.held}
        if held and "kueue" in self._config.scheduling.enabled and await self._api.get(JOBS, *key) is None:
            for gang in held:
                await self._executor.release(key.namespace, "kueue", gang)
