"""How far generation runs ahead of training.

Batches are trained in the schedule's order, and each starts once the weights are at most `maxStaleness` steps short
of its turn. Training whichever rows finish first would favour short completions, and let the long ones age until
they must be thrown away. In order, a count of batches is all that a checkpoint needs: a resume starts every row
again that was started but not trained.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from rljob_worker.core.records import Example, Group
from rljob_worker.data.schedule import Schedule


class Admission:
    """`start` begins a row's episode."""

    def __init__(self, schedule: Schedule, max_staleness: int, start: Callable[[Example], Future[Group]]) -> None:
        self.batches_taken = 0
        self.dropped_rows = 0
        self._schedule, self._max_staleness, self._start = schedule, max_staleness, start
        self._version = 0
        self._ahead: deque[list[Future[Group]]] = deque()

    def advance(self, version: int) -> None:
        self._version = version
        self._admit(min(self._max_staleness + 1, self._schedule.total_steps - version))

    def upcoming(self) -> list[Future[Group]]:
        """The next batch, if it has been started."""
        return list(self._ahead[0]) if self._ahead else []

    def awaited(self) -> list[Future[Group]]:
        """The rows of the next batch that have no fresh samples yet."""
        self._admit(1)  # a step that resamples takes more than was foreseen
        batch = self._ahead[0]
        if running := [group for group in batch if not group.done()]:
            return running
        # Rows age past the bound only where a step took no batch at all.
        too_old = [place for place, group in enumerate(batch) if self._age(group.result()) > self._max_staleness]
        for place in too_old:
            batch[place] = self._start(batch[place].result().example)
        self.dropped_rows += len(too_old)
        return [batch[place] for place in too_old]

    def take(self) -> list[Group]:
        """None is `awaited`."""
        self.batches_taken += 1
        return [group.result() for group in self._ahead.popleft()]

    def _admit(self, batches: int) -> None:
        while len(self._ahead) < batches:
            self._ahead.append(list(map(self._start, self._schedule.batch(self.batches_taken + len(self._ahead)))))

    def _age(self, group: Group) -> int:
        return self._version - min(int(sample.versions.min(initial=self._version)) for sample in group.samples)
