"""An episode's deadline. It stands still while the episode waits for what others use too, such as the model."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self, seconds: float) -> None:
        self.deadline = asyncio.timeout(seconds)  # to be entered
        self.running = True
        self._left, self._waits = seconds, 0

    @contextmanager
    def stopped(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        if not self._waits and self._can_move():
            self._left = (self.deadline.when() or 0) - now()
            self.deadline.reschedule(None)
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits and self._can_move():
                self.deadline.reschedule(now() + self._left)

    def _can_move(self) -> bool:
        return self.running and not self.deadline.expired()
