"""An episode's deadline. It stands still while the episode waits for what others use too, such as the model."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rljob_worker.runtime import debugger


class Clock:
    def __init__(self, seconds: float) -> None:
        self.deadline = asyncio.timeout(None)  # to be entered
        self._loop, self._running = asyncio.get_running_loop(), True
        self._timer = self._loop.call_later(seconds, self._ring)
        self._left, self._waits = seconds, 0

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if not self._waits:
            self._left = self._timer.when() - self._loop.time()
            self._timer.cancel()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits and self._running:
                self._timer = self._loop.call_later(self._left, self._ring)

    def end(self) -> None:
        self._running = False
        self._timer.cancel()

    def _ring(self) -> None:
        if not debugger.was_used():
            self._running = False
            self.deadline.reschedule(self._loop.time())
