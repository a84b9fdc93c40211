"""Copies each running job's metrics and samples from its trainer into its history."""

import asyncio
import json
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rljob_api.protocol import HISTORY_ROUTE, SAMPLES_ROUTE, Report
from rljob_operator.jobs.curves import Curves
from rljob_operator.jobs.history import MAX_POINTS, History, Json, history_name
from rljob_operator.jobs.recent import Recent, recent_name

log = logging.getLogger(__name__)

Fetch = Callable[[str], Awaitable[bytes]]  # a route of trainer 0, with its query

# Every write is a new revision in etcd, so the larger a history has grown, the less often it is saved.
_BYTES_PER_SECOND = 4096
_MIN_SAVE_SECONDS = 5.0
# With many jobs, samples are fetched and whole histories saved in turn. In between, only the new lines are written.
COPIES_PER_SECOND = 10
_MAX_PAGES = 20  # in one call; a long way behind, the next call goes on


@dataclass
class _Followed:
    job: Json
    history: History | None = None
    successor: Curves | None = None  # takes the place of outdated curves, once it has caught up
    unsaved: bool = False
    save_at: float = 0.0
    turn_at: float = 0.0
    sampled_step: int = -1
    recent: Recent | None = None  # what has come since the last save, unless that was of another attempt
    recent_unsaved: bool = False
    written_at: float = -math.inf
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class HistoryKeeper:
    """Its methods never raise: a job must not suffer for its curves, and what was missed is fetched the next time."""

    def __init__(
        self,
        read: Callable[[str, str], Awaitable[Json | None]],
        write: Callable[[Json], Awaitable[object]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`read` gets a ConfigMap by namespace and name, and `write` applies one."""
        self._read, self._write, self._clock = read, write, clock
        self._followed: dict[str, _Followed] = {}

    async def follow(self, job: Json, report: Report, fetch: Fetch) -> None:
        """Call it with each report of the job's trainer 0."""
        if report.total_steps is None:
            return
        followed = self._followed.setdefault(job["metadata"]["uid"], _Followed(job))
        async with followed.lock:
            now, ends = self._clock(), report.step == report.total_steps
            try:
                history = await self._catch_up(followed, job, report, fetch)
                if (now >= followed.turn_at or ends) and history.curves.last_step != followed.sampled_step:
                    history.add_samples(json.loads(await fetch(SAMPLES_ROUTE)))
                    followed.sampled_step, followed.unsaved = history.curves.last_step, True
            except Exception as error:
                log.warning("could not update %s: %r", history_name(job), error)
            if now >= max(followed.save_at, followed.turn_at) or ends:
                await self._save(followed)
            elif now >= followed.written_at + _MIN_SAVE_SECONDS:
                await self._save_recent(followed)

    async def release(self, uid: str) -> None:
        """Call it when a job has no trainer any more, and before the operator stops."""
        if followed := self._followed.pop(uid, None):
            async with followed.lock:
                await self._save(followed)

    async def _catch_up(self, followed: _Followed, job: Json, report: Report, fetch: Fetch) -> History:
        if followed.history is None:
            followed.history = History.from_config_map(
                await self._read(job["metadata"]["namespace"], history_name(job))
            )
            followed.sampled_step = followed.history.curves.last_step
        history = followed.history
        if _note_attempt(history, job, report):
            followed.unsaved, followed.successor, followed.recent, followed.turn_at = True, None, None, 0.0
        followed.unsaved |= _note_checkpoint(history, report)
        if history.outdated and followed.successor is None:
            followed.successor = Curves(MAX_POINTS)
        curves = followed.successor or history.curves
        for _ in range(_MAX_PAGES):
            after = curves.last_step
            if after < report.step:
                page = await fetch(f"{HISTORY_ROUTE}?after={after}")
                await asyncio.to_thread(curves.extend, json.loads(page))
                if followed.recent and curves.last_step != after:
                    followed.recent_unsaved |= followed.recent.add(page)
            if curves.last_step == after:
                followed.unsaved |= history.outdated
                history.curves, history.outdated, followed.successor = curves, False, None
                break
            followed.unsaved |= not history.outdated
        return history

    async def _save(self, followed: _Followed) -> None:
        if (history := followed.history) is None or not followed.unsaved:
            return
        try:
            config_map = await asyncio.to_thread(history.as_config_map, followed.job)
            size = sum(map(len, config_map["binaryData"].values()))
            followed.written_at = now = self._clock()
            followed.save_at = now + max(_MIN_SAVE_SECONDS, size / _BYTES_PER_SECOND)
            # Uneven, so that jobs found together do not have their turns together.
            followed.turn_at = now + len(self._followed) / COPIES_PER_SECOND * random.uniform(0.5, 1.5)
            await self._write(config_map)
            followed.unsaved = followed.recent_unsaved = False
            followed.recent = None if history.outdated else Recent(history.attempt, history.curves.last_step)
        except Exception as error:
            log.warning("could not save %s: %r", history_name(followed.job), error)

    async def _save_recent(self, followed: _Followed) -> None:
        if followed.recent is None or not followed.recent_unsaved:
            return
        try:
            followed.written_at = self._clock()
            await self._write(followed.recent.as_config_map(followed.job))
            followed.recent_unsaved = False
        except Exception as error:
            log.warning("could not save %s: %r", recent_name(followed.job), error)


def _note_attempt(history: History, job: Json, report: Report) -> bool:
    """A new attempt runs the steps after its checkpoint again, and what it logs for them replaces the old."""
    if history.attempt == report.attempt:
        return False
    if history.attempt is not None:
        failure = job.get("status", {}).get("lastFailure") or {}
        failed = failure.get("attempt", -1) >= history.attempt
        text = f"Restarted after {failure['reason']}" if failed else "Resumed"
        history.mark("restart", max(history.curves.last_step, failure["step"] if failed else 0), text)
        history.abandon_after(min(history.checkpoint_step, report.step) or -1)
    history.attempt = report.attempt
    return True


def _note_checkpoint(history: History, report: Report) -> bool:
    step = report.checkpoint_step or 0
    if step == history.checkpoint_step:
        return False
    if step > history.checkpoint_step:
        history.mark("checkpoint", step, "Checkpoint")
    history.checkpoint_step = step
    return True
