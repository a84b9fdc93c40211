"""Rollouts on generation servers. The first rank deals with them, and the others wait with it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from rljob_worker.core.records import Example, Group
from rljob_worker.data.dataset import Dataset
from rljob_worker.generation.base import Sampling
from rljob_worker.rollouts.admission import Admission
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.processes.crew import Crew
from rljob_worker.rollouts.publisher import Publisher
from rljob_worker.runtime.reporting import Preempted
from rljob_worker.weights.publishing import take_part

_BEAT_SECONDS = 0.25
_SILENCE_SECONDS = 1.0


class DecoupledRollouts:
    def __init__(self, config: RolloutsConfig) -> None:
        self._config = config
        self._first = _FirstRank(config) if config.ranks.is_first else None

    def publish(self, step: int) -> None:
        if self._first:
            self._first.publish(step)
        else:
            take_part(self._config.weights())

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
        self._first.publisher.hold_for(started)
        return started

    def finish(self, started: Sequence[Future[Group]]) -> list[Group]:
        self._wait(lambda _: [group for group in started if not group.done()])
        return [group.result() for group in started]

    def metrics(self) -> dict[str, float]:
        return self._first.metrics() if self._first else {}

    def state(self) -> dict[str, Any]:
        return {"batches_taken": self._first.admission.batches_taken if self._first else 0}

    def load_state(self, state: dict[str, Any]) -> None:
        if self._first:
            self._first.admission.batches_taken = state["batches_taken"]

    def close(self) -> None:
        if self._first:
            self._first.crew.close()
            self._first.publisher.close()

    def _wait(self, awaited: Callable[["_FirstRank"], list[Future[Group]]]) -> None:
        """Until there is nothing to wait for. The ranks meet at every beat, to notice a stop request together."""
        ranks, reporter, first = self._config.ranks, self._config.reporter, self._first
        while True:
            done = alive = False
            if first:
                futures.wait(awaited(first), _BEAT_SECONDS)
                first.check()
                done, alive = not awaited(first), first.crew.all_heard_within(_SILENCE_SECONDS)
                reporter.waiting_for_servers(not done and not first.crew.numbers()["servers"])
            done, alive, stop = map(any, zip(*ranks.all_gather((done, alive, reporter.stop_requested)), strict=True))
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
        self.publisher = Publisher(config, self.crew.publish)
        algorithm = spec.algorithm
        self.admission = Admission(
            config.schedule,
            algorithm.max_staleness,
            lambda row: self.start(row, algorithm.samples_per_prompt, config.sampling, algorithm.routing_replay),
        )

    def start(self, example: Example, samples: int, sampling: Sampling, wants_experts: bool = False) -> Future[Group]:
        return self.crew.start(example, samples, sampling, self.publisher.newest, wants_experts)

    def publish(self, step: int) -> None:
        self.publisher.writing.result()
        self.publisher.publish(step, self._config.weights())
        if not self._config.spec.algorithm.max_staleness:
            self.publisher.writing.result()  # the next step needs it, and this is where its time is told
        self.admission.advance(step)

    def check(self) -> None:
        self.crew.check()
        if self.publisher.writing.done():
            self.publisher.writing.result()

    def metrics(self) -> dict[str, float]:
        before, now = self._counted, self.crew.numbers()
        dropped, self.admission.dropped_rows, self._counted = self.admission.dropped_rows, 0, now
        return {
            "fleet/servers": now["servers"],
            **{f"fleet/{name}": now[name] - before[name] for name in ("resent_requests", "trainer_weight_bytes")},
            "fleet/dropped_rows": dropped,
        }
