"""Rollouts on generation servers. The first rank deals with them, and the others wait with it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from rljob_worker.core.records import Example, Group
from rljob_worker.data.dataset import Dataset
from rljob_worker.generation.base import Sampling
from rljob_worker.modeling.loading import compute_dtype
from rljob_worker.replicas.served import served_actor
from rljob_worker.rollouts.admission import Admission
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.processes.crew import Crew
from rljob_worker.rollouts.publisher import Publisher
from rljob_worker.rollouts.shelf import Shelf
from rljob_worker.runtime.reporting import Preempted
from rljob_worker.weights.files import SEES_IMAGES
from rljob_worker.weights.publishing import copy_description
from rljob_worker.weights.staging import Staging, Version
from rljob_worker.weights.transfer import StoredVersions

_BEAT_SECONDS = 0.25
_SILENCE_SECONDS = 1.0
_COUNTED = ("resent_requests", "published_bytes", "trainer_weight_bytes")


class DecoupledRollouts:
    def __init__(self, config: RolloutsConfig) -> None:
        self._config = config
        self._first = _FirstRank(config) if config.ranks.is_first else None
        spec, ranks, shelf = config.spec, config.ranks, self._first.shelf if self._first else None
        actor = served_actor(
            spec, config.generation.backend, config.folder, config.actor, ranks.is_first, config.has_images
        )
        dtype = compute_dtype(spec.models.actor.dtype, ranks.device)
        self._publisher = Publisher(actor, dtype, ranks, shelf, self._describe)

    def publish(self, step: int) -> None:
        version = Version(self._config.assignment.attempt, step)
        self._publisher.publish(version)
        if self._first:
            self._first.published(version)

    def take(self, step: int) -> list[Group]:
        asked_at = time.monotonic()
        self._wait(lambda first: first.admission.awaited())
        if not self._first:
            return []
        self._first.crew.note_taken(self._first.admission.upcoming(), asked_at)
        return self._first.admission.take()

    def upcoming(self) -> list[Future[Group]]:
        return self._first.admission.upcoming() if self._first else []

    def start(self, dataset: Dataset, rows: range, samples_per_prompt: int, sampling: Sampling) -> list[Future[Group]]:
        if not self._first:
            return []
        started = [self._first.start(dataset[row], samples_per_prompt, sampling) for row in rows]
        self._first.shelf.hold_for(started)
        return started

    def finish(self, started: Sequence[Future[Group]]) -> list[Group]:
        self._wait(lambda _: [group for group in started if not group.done()])
        return [group.result() for group in started]

    def metrics(self) -> dict[str, float]:
        if not self._first:
            return {}
        changed = self._publisher.changed_share
        return self._first.metrics() | ({} if changed is None else {"fleet/changed_weights": changed})

    def state(self) -> dict[str, Any]:
        return {"batches_taken": self._first.admission.batches_taken if self._first else 0}

    def load_state(self, state: dict[str, Any]) -> None:
        if self._first:
            self._first.admission.batches_taken = state["batches_taken"]

    def close(self) -> None:
        if self._first:
            self._first.crew.close()
            self._first.shelf.close()

    def _describe(self, folder: Path) -> None:
        copy_description(self._config.folder, folder)
        if self._config.has_images:
            (folder / SEES_IMAGES).touch()

    def _wait(self, awaited: Callable[["_FirstRank"], list[Future[Group]]]) -> None:
        """Until there is nothing to wait for. The ranks meet at every beat, to notice a stop request together."""
        ranks, reporter, first = self._config.ranks, self._config.reporter, self._first
        while True:
            done = alive = damaged = False
            if first:
                futures.wait(awaited(first), _BEAT_SECONDS)
                first.check()
                done, alive = not awaited(first), first.crew.all_heard_within(_SILENCE_SECONDS)
                reporter.waiting_for_servers(not done and not first.crew.numbers()["servers"])
                damaged = first.hears_of_damage()
            own = done, alive, damaged, reporter.stop_requested
            done, alive, damaged, stop = map(any, zip(*ranks.all_gather(own), strict=True))
            if damaged:
                self._publisher.start_over()
            if done:
                return
            if stop:
                raise Preempted
            # Every request has a deadline of its own, so only a silent rollout process counts as a stall.
            if alive:
                reporter.progress("waiting for rollouts")


class _FirstRank:
    def __init__(self, config: RolloutsConfig) -> None:
        self._config, spec = config, config.spec
        self._counted: Counter[str] = Counter()
        # The inner tokenizer decodes alike, and spares the children from importing transformers and torch.
        inner = getattr(config.rules.tokenizer, "backend_tokenizer", config.rules.tokenizer)
        self.crew = Crew(config, config.rules if spec.agent else replace(config.rules, tokenizer=inner))
        assignment = config.assignment
        stored = StoredVersions(assignment.output) if spec.generation.weight_sync == "storage" else None
        self.shelf = Shelf(Staging(assignment.scratch), stored, assignment.attempt, self.crew.publish)
        self._newest, self._damaged_parcels = Version(assignment.attempt, 0), 0
        algorithm = spec.algorithm
        self.admission = Admission(
            config.schedule,
            algorithm.max_staleness,
            lambda row: self.start(row, algorithm.samples_per_prompt, config.sampling, algorithm.routing_replay),
        )

    def start(self, example: Example, samples: int, sampling: Sampling, wants_experts: bool = False) -> Future[Group]:
        return self.crew.start(example, samples, sampling, self._newest, wants_experts)

    def published(self, version: Version) -> None:
        self._newest = version
        if not self._config.spec.algorithm.max_staleness:
            self.shelf.offering.result()  # the next step needs it, and this is where its time is told
        self.admission.advance(version.step)

    def check(self) -> None:
        self.crew.check()
        if self.shelf.offering.done():
            self.shelf.offering.result()

    def hears_of_damage(self) -> bool:
        """True once for each time that servers find the trainer's own copy of a parcel unusable."""
        before, self._damaged_parcels = self._damaged_parcels, self.crew.numbers()["damaged_parcels"]
        return self._damaged_parcels > before

    def metrics(self) -> dict[str, float]:
        before, now = self._counted, self.crew.numbers()
        now["published_bytes"] = self.shelf.bytes_written
        dropped, self.admission.dropped_rows, self._counted = self.admission.dropped_rows, 0, now
        return {
            "fleet/servers": now["servers"],
            **{f"fleet/{name}": now[name] - before[name] for name in _COUNTED},
            "fleet/dropped_rows": dropped,
        }
