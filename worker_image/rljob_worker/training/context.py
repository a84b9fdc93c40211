"""What the loop's parts share."""

import random
from dataclasses import dataclass

import numpy as np
import torch

from rljob_api.spec import RLJobSpec
from rljob_worker.core.records import derive_seed
from rljob_worker.core.stats import Stats
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Preempted, Reporter

_REHEARSAL_STEPS = 3


@dataclass
class Context:
    spec: RLJobSpec
    ranks: Ranks
    reporter: Reporter
    stats: Stats
    scheduled_steps: int
    _last_step: int | None = None

    @property
    def total_steps(self) -> int:
        if self._last_step is not None:
            return self._last_step
        steps = self.scheduled_steps if self.spec.algorithm.trains else 0
        return min(steps, _REHEARSAL_STEPS) if self.spec.rehearsal else steps

    def end_at(self, step: int) -> None:
        """The step that the weights are at is the last one, whatever was scheduled."""
        self._last_step = step

    def stop_if_asked(self) -> None:
        """A collective: when one rank was asked to stop, all of them raise Preempted here."""
        if self.ranks.any(self.reporter.stop_requested):
            raise Preempted

    def seed_generators(self, step: int, purpose: str) -> None:
        """Makes the global generators draw the same numbers on every rank, and again after a resume."""
        seed = derive_seed(self.spec.seed, step, purpose)
        random.seed(seed)
        np.random.seed(seed % (1 << 32))
        torch.manual_seed(seed)
