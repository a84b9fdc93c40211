"""Rollouts on the trainer's own devices: each generator takes its share of the rows, between updates."""

import asyncio
from collections.abc import Sequence
from itertools import chain
from typing import Any

from rljob_worker.core.records import Example, Group
from rljob_worker.generation.base import Sampling
from rljob_worker.modeling.loading import load_tokenizer
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.episode import Episodes
from rljob_worker.rollouts.local import LocalBuiltin, LocalGenerator, LocalServer
from rljob_worker.runtime.pinned_code import pin, pinned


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
        self._tokenizer = load_tokenizer(config.folder, spec.models.actor.trust_remote_code)
        self._events = asyncio.Runner()
        self._unloaded_step: int | None = None
        self._batches_taken = 0

    def publish(self, step: int) -> None:
        # The actor cannot change again before the next samples are drawn, and after the last step none may be.
        self._unloaded_step = step

    def take(self, step: int) -> list[Group]:
        examples = self._config.schedule.batch(self._batches_taken)
        self._batches_taken += 1
        return self.sample(examples, self._config.spec.algorithm.samples_per_prompt, self._config.sampling)

    def sample(self, examples: Sequence[Example], samples_per_prompt: int, sampling: Sampling) -> list[Group]:
        if self._unloaded_step is not None:
            self._local.take_weights(self._unloaded_step)
            self._unloaded_step = None
        generators = self._config.generation.layout.data
        own = self._play(examples[self._share :: generators], samples_per_prompt, sampling)
        groups = self._events.get_loop().run_until_complete(own)
        self._pass_on_warnings()
        shares = self._config.ranks.all_gather(groups if self._leads else [])[:: self._config.generation.devices_each]
        return [shares[index % generators][index // generators] for index in range(len(examples))]

    def metrics(self) -> dict[str, float]:
        return {}

    def state(self) -> dict[str, Any]:
        return {"batches_taken": self._batches_taken}

    def load_state(self, state: dict[str, Any]) -> None:
        self._batches_taken = state["batches_taken"]

    def close(self) -> None:
        self._rewards.close()
        self._events.get_loop().run_until_complete(self._local.close())
        self._events.close()

    def _pass_on_warnings(self) -> None:
        """Only the first pod's warnings reach the job's status."""
        for warning in chain.from_iterable(self._config.ranks.all_gather(self._warnings)):
            self._config.reporter.warn(warning)
        self._warnings.clear()

    async def _play(self, examples: Sequence[Example], samples_per_prompt: int, sampling: Sampling) -> list[Group]:
        async with self._local.awake():
            if self._local.generator is None:
                return []
            episodes = Episodes(self._local.generator, self._rewards, self._tokenizer, self._config.spec.seed)
            return await asyncio.gather(*(episodes.run(example, samples_per_prompt, sampling) for example in examples))
