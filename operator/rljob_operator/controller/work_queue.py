"""The jobs that need a look. One is never worked on twice at once, and a slow one holds up no other."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from rljob_operator.jobs.names import Key


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._waiting: set[Key] = set()
        self._active: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, key: Key) -> None:
        if key not in self._waiting:
            self._waiting.add(key)
            if key not in self._active:
                self._ready.put_nowait(key)

    async def work(self, handle: Callable[[Key], Awaitable[float | None]]) -> None:
        """Takes keys for ever. `handle` returns the Unix time at which it wants the key again, if any."""
        while True:
            key = await self._ready.get()
            self._waiting.remove(key)
            self._active.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            try:
                if (again := await handle(key)) is not None:
                    self._timers[key] = asyncio.get_running_loop().call_later(again - time.time(), self.add, key)
            finally:
                self._active.remove(key)
                if key in self._waiting:
                    self._ready.put_nowait(key)
            # Neither a full queue nor a turn without requests yields to the watches and the Lease.
            await asyncio.sleep(0)
