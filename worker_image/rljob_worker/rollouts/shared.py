"""Rollouts on the trainer's own devices: each generator takes its share of the rows, between updates."""

import asyncio
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from rljob_worker.generation.base import Sampling
from rljob_worker.generation.builtin.create import create_decoder
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.modeling.loading import load_tokenizer
from rljob_worker.ranks import TIMEOUT
from rljob_worker.records import Example, Group
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.episode import Episodes


class SharedRollouts:
    def __init__(self, config: RolloutsConfig) -> None:
        self._config = config
        spec, ranks, size = config.spec, config.ranks, config.generation.devices_each
        self._share, tensor_rank = divmod(ranks.rank, size)
        # The ranks of a tensor group sample the same tokens, so only its first one scores and reports them.
        self._leads = tensor_rank == 0
        tensor_group = dist.new_subgroups(size, timeout=TIMEOUT)[0] if size > 1 else None
        self._decoder = create_decoder(spec, config.folder, ranks.device, tensor_group)
        self._rewards = RuleRewards(spec.rewards if self._leads else [], config.folder)
        self._episodes = Episodes(
            BuiltinGenerator(self._decoder, on_step=lambda: config.reporter.progress("generating")),
            self._rewards,
            load_tokenizer(config.folder, spec.models.actor.trust_remote_code),
            spec.seed,
        )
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
            self._decoder.load_weights(self._config.weights(), self._unloaded_step)
            self._unloaded_step = None

        async def run(share: Sequence[Example]) -> list[Group]:
            return await asyncio.gather(*(self._episodes.run(e, samples_per_prompt, sampling) for e in share))

        generators = self._config.generation.layout.data
        groups = self._events.get_loop().run_until_complete(run(examples[self._share :: generators]))
        self._decoder.free_cache()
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
        self._events.close()
