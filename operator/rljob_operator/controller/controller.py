"""What the leading replica does: reconciles each job whose key is queued, and polls its trainer."""

import asyncio
import logging
import time
from functools import partial

from rljob_api.lifecycle import WorkerId
from rljob_api.protocol import Report
from rljob_operator.controller import metrics
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.keeper import HistoryKeeper
from rljob_operator.controller.poller import Poller
from rljob_operator.controller.reconcile import Reconciler
from rljob_operator.controller.work_queue import WorkQueue
from rljob_operator.controller.workers import WorkerClient
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.job import Job
from rljob_operator.jobs.names import Key
from rljob_operator.jobs.tokens import load_key
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import CONFIG_MAPS

log = logging.getLogger(__name__)

_WORKERS = 16
_MAX_RETRY_SECONDS = 30
# What each job owns is checked this often, or less often when there are more jobs than this rate allows.
_PATROL_SECONDS, _CHECKS_PER_SECOND = 10, 5


class Controller:
    def __init__(self, api: AsyncKube, cache: Cache, config: Config, key: bytes, client: WorkerClient) -> None:
        self._api, self._cache, self._client = api, cache, client
        self._config, self._key = config, key
        self._reconciler = Reconciler(api, cache, config, key)
        self._queue: WorkQueue | None = None
        self._delays: dict[Key, float] = {}
        metrics.LEADER.set_function(lambda: self.leading)
        metrics.QUEUE_DEPTH.set_function(lambda: len(self._queue or ()))

    @property
    def leading(self) -> bool:
        return self._queue is not None

    def enqueue(self, key: Key) -> None:
        if self._queue is not None:
            self._queue.add(key)

    async def refresh(self, key: Key) -> None:
        await self._reconciler.refresh(key)
        self.enqueue(key)

    async def lead(self) -> None:
        """Runs until it is cancelled. If one of its tasks dies, so does the operator."""
        self._queue = queue = WorkQueue()
        self._reconciler.memories.clear()
        keeper = HistoryKeeper(partial(self._api.get, CONFIG_MAPS), self._api.apply)
        try:
            async with asyncio.TaskGroup() as tasks:
                poller = Poller(self._cache, self._client, keeper, tasks, self._deliver)
                for key in self._cache.jobs.keys() | self._cache.pods.keys():
                    queue.add(key)
                tasks.create_task(self._patrol())
                for _ in range(_WORKERS):
                    tasks.create_task(queue.work(partial(self._handle, poller)))
        finally:
            self._queue = None

    async def _patrol(self) -> None:
        """No event tells of a deleted Service or Secret, so each unfinished job is checked in its turn."""
        while True:
            began = time.monotonic()
            try:
                await load_key(self._api, self._config.namespace, self._config.name, self._key)
            except ApiError as error:
                log.warning("Cannot check the operator's own Secret: %s", error)
            for key in list(self._reconciler.memories):
                job, memory = self._cache.jobs.get(key), self._reconciler.memories.get(key)
                if job and memory and job.status.pinned and not job.status.finished:
                    memory.intact = False
                    self.enqueue(key)
                    await asyncio.sleep(1 / _CHECKS_PER_SECOND)
            await asyncio.sleep(began + min(_PATROL_SECONDS, self._config.audit_seconds) - time.monotonic())

    async def _handle(self, poller: Poller, key: Key) -> float | None:
        """Whatever goes wrong with one job is tried again later, and touches no other."""
        poller.follow(key)
        before = self._cache.jobs.get(key)
        try:
            with metrics.RECONCILE_SECONDS.time():
                wake_at = await self._reconciler.reconcile(key)
        except Exception as error:
            delay = self._delays[key] = min(2 * self._delays.get(key, 0.25), _MAX_RETRY_SECONDS)
            # The job was changed or deleted meanwhile, and the watch is about to say so.
            if not (isinstance(error, ApiError) and error.status in (404, 409)):
                metrics.RECONCILE_ERRORS.inc()
                log.error("%s: %s. Trying again in %g s.", key, error, delay, exc_info=not isinstance(error, ApiError))
            return time.time() + delay
        self._delays.pop(key, None)
        if (after := self._cache.jobs.get(key)) is None:
            metrics.forget(key)
        elif before and after.status.finished and not before.status.finished:
            self._wake_those_waiting(key.namespace)
        return wake_at

    def _wake_those_waiting(self, namespace: str) -> None:
        for key, memory in self._reconciler.memories.items():
            if key.namespace == namespace and memory.obstacle and memory.obstacle.cause.reason == "WaitingForJob":
                memory.retry_at = 0
                self.enqueue(key)

    def _deliver(self, job: Job, worker: WorkerId, report: Report) -> None:
        memory = self._reconciler.memories.get(job.key)
        if memory and memory.uid == job.uid and memory.reports.get(worker) != report:
            memory.reports = {worker: report}
            self.enqueue(job.key)
