"""Our end of one reward process."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rljob_api.errors import UserError
from rljob_worker.core.records import Row, Sample
from rljob_worker.rewards.grade import Misuse
from rljob_worker.rewards.request_format import pack_request
from rljob_worker.runtime import debugger
from rljob_worker.runtime.pinned_code import pin, pinned

# User code may load a model when it is imported.
_START_SECONDS = 600


class Lost(Exception):
    """The process crashed, or was killed for taking too long."""


class RewardProcess:
    """Threads do the reading and writing, so that it belongs to no event loop and can be closed from anywhere."""

    def __init__(self, setup: dict[str, Any], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "rljob_worker.rewards.child", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._ids = itertools.count()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "reward-requests")
        self.ended: str | None = None
        self._started = self._send(setup | {"code": pinned()})
        threading.Thread(target=self._read, name="reward-replies", daemon=True).start()

    async def ready(self) -> dict[str, Any]:
        """What kind of reward it found."""
        return await self._reply(self._started, _START_SECONDS, "to load")

    async def call(self, row: Row, samples: Sequence[Sample], timeout: float) -> dict[str, Any]:
        with_ids = (await self.ready())["takes_ids"]
        return await self._reply(self._send({"row": vars(row)}, samples, with_ids), timeout, "(timeoutSeconds)")

    def stop(self, cause: str = "its process was stopped") -> None:
        with self._lock:
            if self.ended is None:
                self.ended = cause
                self._process.terminate()
                self._writer.submit(self._close_input)
                self._writer.shutdown(wait=False)
            waiting, self._waiting = self._waiting, {}
        for future in waiting.values():
            future.set_result({"ended": cause})

    def close(self) -> None:
        self.stop()
        self._process.wait()

    async def _reply(self, future: Future[dict[str, Any]], timeout: float, limit: str) -> dict[str, Any]:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(future), timeout)
        if debugger.was_used():
            await asyncio.wrap_future(future)
        # Asked of the future itself: the event loop may have been too busy to see a reply that came in time.
        if not future.done():
            self.stop(f"it timed out after {timeout:g} s {limit}, and its process was killed")
        reply = future.result()
        if "ended" in reply:
            raise Lost(reply["ended"])
        if "misuse" in reply:
            raise UserError(reply["misuse"], "InvalidUserCode") if reply.get("complete") else Misuse(reply["misuse"])
        pin(reply.pop("code", {}))
        for warning in reply.pop("warnings", ()):
            self._warn(warning)
        return reply

    def _send(
        self, fields: dict[str, Any], samples: Sequence[Sample] = (), with_ids: bool = False
    ) -> Future[dict[str, Any]]:
        future: Future[dict[str, Any]] = Future()
        future.set_running_or_notify_cancel()  # so that giving up the wait leaves it alone
        with self._lock:
            if self.ended is not None:
                raise Lost(self.ended)
            number = next(self._ids)
            self._waiting[number] = future
            self._writer.submit(self._write, pack_request({"id": number, **fields}, samples, with_ids))
        return future

    def _write(self, request: memoryview) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # the reader says why
            self._process.stdin.write(request)
            self._process.stdin.flush()

    def _close_input(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()

    def _read(self) -> None:
        assert self._process.stdout
        cause = "its process was killed"
        with self._process.stdout as replies, suppress(ValueError):
            for reply in map(json.loads, replies):
                if "ended" in reply:
                    cause = reply["ended"]
                    break
                with self._lock:
                    future = self._waiting.pop(reply["id"], None)
                if future is not None:
                    future.set_result(reply)
        self.stop(cause)
        self._process.wait()
