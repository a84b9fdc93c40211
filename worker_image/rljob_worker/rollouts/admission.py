"""How far generation runs ahead of training.

Batches are trained in the schedule's order, and each starts once the weights are at most `maxStaleness` steps short
of its turn. Training whichever rows finish first would favour short completions, and let the long ones age until
they must be thrown away. In order, a count of batches is all that a checkpoint needs: a resume starts every row
again that was started but not trained.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rljob_worker.core.records import Example, Group, Sample
from rljob_worker.data.schedule import Schedule


@dataclass
class _Place:
    example: Example
    ticket: int


class Admission:
    """`start` begins a row's episode. Its samples will appear in `finished` under the ticket that it returns."""

    def __init__(
        self,
        schedule: Schedule,
        max_staleness: int,
        start: Callable[[Example], int],
        finished: dict[int, tuple[Sample, ...]],
    ) -> None:
        self.batches_taken = 0
        self.dropped_rows = 0
        self._schedule, self._max_staleness = schedule, max_staleness
        self._start, self._finished = start, finished
        self._version = 0
        self._ahead: deque[list[_Place]] = deque()

    def advance(self, version: int) -> None:
        self._version = version
        self._admit(min(self._max_staleness + 1, self._schedule.total_steps - version))

    def next_batch(self) -> list[Group] | None:
        """None until all of its rows have fresh samples."""
        self._admit(1)  # a step that resamples takes more than was foreseen
        places = self._ahead[0]
        if any(place.ticket not in self._finished for place in places):
            return None
        # Rows age past the bound only where a step took no batch at all.
        if too_old := [place for place in places if self._age(place) > self._max_staleness]:
            for place in too_old:
                del self._finished[place.ticket]
                place.ticket = self._start(place.example)
            self.dropped_rows += len(too_old)
            return None
        self.batches_taken += 1
        return [Group(place.example, self._finished.pop(place.ticket)) for place in self._ahead.popleft()]

    def _admit(self, batches: int) -> None:
        while len(self._ahead) < batches:
            examples = self._schedule.batch(self.batches_taken + len(self._ahead))
            self._ahead.append([_Place(example, self._start(example)) for example in examples])

    def _age(self, place: _Place) -> int:
        return self._version - min(min(sample.versions) for sample in self._finished[place.ticket])
