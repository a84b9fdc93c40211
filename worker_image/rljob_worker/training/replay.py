"""The replay buffer: the last steps' rollouts, and the choice of what a step trains on."""

import random
from collections import deque
from itertools import chain
from typing import Any

from rljob_api.spec.monitoring import ReplaySpec
from rljob_worker.core.records import Group, Sample, derive_seed
from rljob_worker.data.schedule import Schedule
from rljob_worker.training.hooks import Hook


class Replay:
    def __init__(self, spec: ReplaySpec, select: Hook, schedule: Schedule, seed: int) -> None:
        self._from_step, self._select, self._schedule, self._seed = spec.from_step, select, schedule, seed
        self._steps: deque[list[Group]] = deque(maxlen=spec.keep_steps)

    def __len__(self) -> int:
        return sum(map(len, self._steps))

    def choose(self, step: int, fresh: list[Group]) -> list[Group]:
        """What the step trains on: the user's choice, or the fresh groups and as many kept ones at random."""
        if step < self._from_step:
            return fresh
        kept = list(chain.from_iterable(self._steps))
        self._steps.append(fresh)
        if not self._select:
            chooser = random.Random(derive_seed(self._seed, step, "replay"))
            return fresh + chooser.sample(kept, min(len(fresh), len(kept)))
        chosen = self._select.call(step, step, list(fresh), kept)
        if not isinstance(chosen, list | tuple) or not all(isinstance(g, Group) and g.samples for g in chosen):
            raise self._select.error(f"returned {chosen!r:.80}. Return a list of the groups that it was given")
        return list(chosen)

    def state(self) -> list[Any]:
        """Rows are saved by their number, since a resume reads the same data."""
        return [
            [[group.example.epoch, group.example.row.id, [vars(sample) for sample in group.samples]] for group in step]
            for step in self._steps
        ]

    def load_state(self, state: list[Any]) -> None:
        self._steps.extend(
            [
                Group(self._schedule.example(epoch, row_id), tuple(Sample(**sample) for sample in samples))
                for epoch, row_id, samples in step
            ]
            for step in state
        )
