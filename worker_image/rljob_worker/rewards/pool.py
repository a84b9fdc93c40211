"""Runs the verifier or a user's function in processes, and replaces those that hang or crash.

pebble's pool leaves running what a timed-out call started, outlives a worker that is killed, and cannot overlap async
calls in a process. It also fails for good once an idle process dies.
"""

import asyncio
import functools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rljob_api.spec.endpoint import CONCURRENT_REQUESTS
from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.records import Row, Sample
from rljob_worker.rewards.functions import Job
from rljob_worker.rewards.grade import Grade, Misuse
from rljob_worker.rewards.notices import ErrorNotices
from rljob_worker.rewards.process import Lost, RewardProcess
from rljob_worker.runtime.machine import usable_cpus
from rljob_worker.runtime.pinned_code import edited

log = logging.getLogger(__name__)

_MAX_PROCESSES = 4


class ProcessPool:
    """A plain function has a process to itself for each call. The calls of an async one share a process."""

    def __init__(self, spec: RewardSpec, field: str, job: Job, row: Row | None, warn: Callable[[str], None]) -> None:
        """With a row, starting also checks that the function's parameters can be filled from it."""
        self._spec, self._warn, self._notices = spec, functools.cache(warn), ErrorNotices()  # each warning once
        self._setup = {"type": spec.type, "function": spec.function, "signature": spec.signature, "args": spec.args}
        self._setup |= {"field": field, "job": vars(job), "row": vars(row) if row else None}
        self._processes: list[RewardProcess] = []
        self._idle: list[RewardProcess] = []
        self._first: RewardProcess | None = None
        self._shared: RewardProcess | None = None
        self._closed = False
        self._own_turns = asyncio.Semaphore(spec.concurrency or min(usable_cpus(), _MAX_PROCESSES))
        self._shared_turns = asyncio.Semaphore(spec.concurrency or CONCURRENT_REQUESTS)

    async def start(self) -> dict[str, Any]:
        """Loads the reward, and says of what kind it is."""
        if self._first is None:
            self._first = self._shared = self._new_process()
        try:
            kind = await self._first.ready()
        except Lost as lost:
            raise Misuse(f"cannot be loaded: {lost}.") from None
        if self._shared and not kind["is_async"]:
            self._idle.append(self._shared)
            self._shared = None
        return kind

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Grade]:
        if (await self.start())["per_completion"]:
            return await self._one_by_one(row, samples)
        grades, error = await self._call(row, samples)
        if error is None or len(samples) == 1:
            return grades
        # So that one completion that breaks the function does not cost the others their rewards.
        failed, grades = grades[0], await self._one_by_one(row, samples)
        if not any(grade.error for grade in grades) and self._notices.is_news(error):
            self._warn(f"failed on the group of {row.where}: {error}. It scored the completions one by one.")
            if failed.traceback:
                log.warning("%s", failed.traceback)
        return grades

    async def _one_by_one(self, row: Row, samples: Sequence[Sample]) -> list[Grade]:
        results = await asyncio.gather(*(self._call(row, [sample]) for sample in samples))
        return [grades[0] for grades, _ in results]

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.stop()
        for process in self._processes:
            process.close()

    async def _call(self, row: Row, samples: Sequence[Sample]) -> tuple[list[Grade], str | None]:
        try:
            reply = await self._send(row, samples)
        except Lost as lost:
            reply = {"error": str(lost)}
        if "error" in reply:
            return [Grade(error=reply["error"], traceback=reply.get("traceback", ""))] * len(samples), reply["error"]
        return [Grade(**fields) for fields in reply["grades"]], None

    async def _send(self, row: Row, samples: Sequence[Sample]) -> dict[str, Any]:
        if self._shared:
            async with self._shared_turns:
                if self._shared.ended:
                    self._shared = self._new_process()
                # Any call in a shared process may be the one that brought it down, so each is then tried alone.
                with suppress(Lost):
                    return await self._shared.call(row, samples, self._spec.timeout)
        async with self._own_turns:
            self._idle = [process for process in self._idle if not process.ended]
            process = self._idle.pop() if self._idle else self._new_process()
            try:
                return await process.call(row, samples, self._spec.timeout)
            except asyncio.CancelledError:
                process.stop()  # it is still busy, which would count against the next call's time
                raise
            finally:
                self._idle.append(process)

    def _new_process(self) -> RewardProcess:
        if self._closed:
            raise asyncio.CancelledError
        for path in edited() if self._spec.type == "python" else ():
            self._warn(
                f"goes on with {os.path.basename(path)} as it was at the start. Restart the job to use the edit."
            )
        alive = [process for process in self._processes if not process.ended]
        self._processes = [*alive, RewardProcess(self._setup, self._warn)]
        return self._processes[-1]
