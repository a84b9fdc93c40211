"""Asks each job's first trainer how it is doing. Every job has its own task, so one that hangs delays no other."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from functools import partial

from pydantic import ValidationError

from rljob_api.lifecycle import WorkerId
from rljob_api.protocol import REPORT_ROUTE, Report
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.keeper import HistoryKeeper
from rljob_operator.controller.workers import WorkerClient, WorkerError
from rljob_operator.jobs.job import Job
from rljob_operator.jobs.names import Key
from rljob_operator.jobs.pod import Pod
from rljob_operator.kube.kinds import Object

log = logging.getLogger(__name__)

# A few jobs are asked often. Many are asked less often, which also bounds the status writes.
_MIN_SECONDS, _MAX_SECONDS, _POLLS_PER_SECOND = 2, 12, 50


class Poller:
    def __init__(
        self,
        cache: Cache,
        client: WorkerClient,
        keeper: HistoryKeeper,
        tasks: asyncio.TaskGroup,
        deliver: Callable[[Job, WorkerId, Report], None],
    ) -> None:
        self._cache, self._client, self._keeper, self._tasks, self._deliver = cache, client, keeper, tasks, deliver
        self._following: set[str] = set()

    def follow(self, key: Key) -> None:
        """Starts polling if the job has a trainer that runs. It ends by itself."""
        job = self._cache.jobs.get(key)
        if job and job.uid not in self._following and self._leader(job):
            self._following.add(job.uid)
            self._tasks.create_task(self._follow(key, job.uid))

    def _leader(self, job: Job) -> Pod | None:
        first = (pod for pod in self._cache.pods_of(job) if pod.worker.id[:2] == ("trainer", 0) and pod.reachable)
        return max(first, key=lambda pod: pod.worker.id.attempt, default=None)

    async def _follow(self, key: Key, uid: str) -> None:
        problem = ""
        try:
            while (job := self._cache.jobs.get(key)) and job.uid == uid and (pod := self._leader(job)):
                began, jobs = time.monotonic(), len(self._following)
                try:
                    report = Report.model_validate_json(await self._client.fetch(pod, REPORT_ROUTE))
                except (WorkerError, ValidationError) as error:
                    if not problem:
                        problem = str(error) if isinstance(error, WorkerError) else "its report cannot be read"
                        log.warning("%s: no progress report: %s", key, problem)
                else:
                    problem = ""
                    self._deliver(job, pod.worker.id, report)
                    await self._keeper.follow(_as_object(job), report, partial(self._client.fetch, pod))
                interval = min(max(jobs / _POLLS_PER_SECOND, _MIN_SECONDS), _MAX_SECONDS)
                # Uneven, so that jobs found together are not asked together for ever.
                await asyncio.sleep(began + interval * random.uniform(0.8, 1) - time.monotonic())
        finally:
            await self._keeper.release(uid)
            self._following.discard(uid)
        self.follow(key)


def _as_object(job: Job) -> Object:
    metadata = {"namespace": job.names.namespace, "name": job.names.name, "uid": job.uid}
    return {**job.names.reference, "metadata": metadata, "status": job.status.as_json()}
