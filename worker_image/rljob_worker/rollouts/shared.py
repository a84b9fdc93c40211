"""Rollouts on the trainer's own devices: each generator takes its share of the rows, between updates."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any

from rljob_worker.core.records import Example, Group, Sample
from rljob_worker.data.dataset import Dataset
from rljob_worker.generation.base import Sampling
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.episode import Task
from rljob_worker.rollouts.local import LocalBuiltin, LocalGenerator, LocalServer
from rljob_worker.rollouts.playing import create_episodes
from rljob_worker.runtime.pinned_code import pin, pinned
from rljob_worker.runtime.reporting import Preempted


class SharedRollouts:
    def __init__(self, config: RolloutsConfig) -> None:
        self._config, spec = config, config.spec
        self._share, place = divmod(config.ranks.rank, config.generation.devices_each)
        self._leads = place == 0  # it scores and reports its generator's samples
        self._local: LocalGenerator = (LocalBuiltin if config.generation.backend == "hf" else LocalServer)(config)
        pin(config.ranks.broadcast(pinned()), replace=True)
        self._warnings: list[str] = []
        rewards, steps = spec.rewards if self._leads else [], config.schedule.total_steps
        self._rewards = RuleRewards(rewards, config.folder, steps, warn=self._warnings.append)
        self._events = asyncio.Runner()
        agent = spec.agent if self._leads else None
        self._episodes = create_episodes(agent, config.rules, self._rewards, self._warnings.append)
        self._events.get_loop().run_until_complete(self._episodes.start())
        self._unloaded_step: int | None = None
        self._batches_taken = 0

    def publish(self, step: int) -> None:
        # The actor cannot change again before the next samples are drawn, and after the last step none may be.
        self._unloaded_step = step

    def take(self, step: int) -> list[Group]:
        config = self._config
        draws, algorithm = config.schedule.draws(self._batches_taken), config.spec.algorithm
        self._batches_taken += 1
        settings = algorithm.samples_per_prompt, config.sampling, algorithm.routing_replay
        return self._sample(range(len(draws)), lambda place: config.schedule.example(*draws[place]), *settings)

    def upcoming(self) -> list[Future[Group]]:
        return []

    def start(self, dataset: Dataset, rows: range, samples_per_prompt: int, sampling: Sampling) -> list[Future[Group]]:
        """The devices are the trainer's, so it is done at once."""
        groups = self._sample(rows, dataset.__getitem__, samples_per_prompt, sampling)
        finished: list[Future[Group]] = [Future() for _ in groups]
        for future, group in zip(finished, groups, strict=True):
            future.set_result(group)
        return finished

    def finish(self, started: Sequence[Future[Group]]) -> list[Group]:
        return [group.result() for group in started]

    def metrics(self) -> dict[str, float]:
        return {}

    def state(self) -> dict[str, Any]:
        return {"batches_taken": self._batches_taken}

    def load_state(self, state: dict[str, Any]) -> None:
        self._batches_taken = state["batches_taken"]

    def close(self) -> None:
        self._events.get_loop().run_until_complete(_cancelled(asyncio.all_tasks(self._events.get_loop())))
        self._rewards.close()
        self._events.get_loop().run_until_complete(self._episodes.close())
        self._events.get_loop().run_until_complete(self._local.close())
        self._events.close()

    def _sample(
        self,
        rows: Sequence[int],
        example: Callable[[int], Example],
        samples: int,
        sampling: Sampling,
        wants_experts: bool = False,
    ) -> list[Group]:
        if self._unloaded_step is not None:
            self._local.take_weights(self._unloaded_step)
            self._unloaded_step = None
        generators = self._config.generation.layout.data
        tasks = [Task.of(example(row), samples, sampling, wants_experts) for row in rows[self._share :: generators]]
        own = self._events.get_loop().run_until_complete(self._play(tasks))
        if self._config.spec.agent and self._config.ranks.any(own is None):
            raise Preempted
        told = self._config.ranks.gather(((own or []) if self._leads else [], self._warnings[:]))
        self._warnings.clear()
        # Only the first pod's warnings reach the job's status.
        for warning in chain.from_iterable(warnings for _, warnings in told):
            self._config.reporter.warn(warning)
        shares = [share for share, _ in told[:: self._config.generation.devices_each]]
        places = enumerate(rows if self._config.ranks.is_first else ())
        return [Group(example(row), shares[place % generators][place // generators]) for place, row in places]

    async def _play(self, tasks: list[Task]) -> list[tuple[Sample, ...]] | None:
        """None if it gave them up, on a request to stop: an agent's episodes may outlast the grace period."""
        reporter = self._config.reporter
        async with self._local.awake():
            if self._local.generator is None:
                return []
            runs = [asyncio.create_task(self._episodes.run(task, self._local.generator.generate)) for task in tasks]
            groups = asyncio.gather(*runs)
            try:
                while self._config.spec.agent and not (await asyncio.wait([groups], timeout=1))[0]:
                    if reporter.stop_requested:
                        return None
                    reporter.progress("playing episodes")  # they have deadlines of their own
                return await groups
            finally:
                await _cancelled([*runs, groups])


async def _cancelled(work: Collection[asyncio.Future[Any]]) -> None:
    for each in work:
        each.cancel()
    await asyncio.gather(*work, return_exceptions=True)
