"""The Rollouts interface. Every rank calls every method, and only the first gets groups, metrics and state."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rljob_api.plan import Generation
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_worker.core.records import Group
from rljob_worker.data.dataset import Dataset
from rljob_worker.data.schedule import Schedule
from rljob_worker.engines.base import Engine
from rljob_worker.generation.base import Sampling
from rljob_worker.rollouts.episode import Rules
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter


@dataclass(frozen=True)
class RolloutsConfig:
    spec: RLJobSpec
    generation: Generation
    assignment: Assignment
    ranks: Ranks
    reporter: Reporter
    folder: Path  # the actor's config and tokenizer
    sampling: Sampling
    rules: Rules
    schedule: Schedule
    actor: Engine
    has_images: bool = False


class Rollouts(Protocol):
    """Groups come back scored by every reward but the `model` ones, which run on the trainer's devices."""

    def publish(self, step: int) -> None:
        """From now on, sample from the actor as it is, which has been trained for `step` steps."""

    def take(self, step: int) -> list[Group]:
        """The next batch of training rows with their samples. A step may take further batches, to resample."""

    def upcoming(self) -> list[Future[Group]]:
        """What `take` is likely to give next, as far as it is being sampled already. Any thread may wait for it."""

    def start(self, dataset: Dataset, rows: range, samples_per_prompt: int, sampling: Sampling) -> list[Future[Group]]:
        """Samples other rows, such as held-out ones, from the weights that were published last and from no others."""

    def finish(self, started: Sequence[Future[Group]]) -> list[Group]:
        """Waits for them."""

    def metrics(self) -> dict[str, float]:
        """What it has to add to metrics.jsonl since the last call."""

    def state(self) -> dict[str, Any]:
        """For a checkpoint, as JSON."""

    def load_state(self, state: dict[str, Any]) -> None: ...

    def close(self) -> None: ...
