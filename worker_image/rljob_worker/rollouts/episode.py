"""An episode: one data row becomes one scored group."""

from dataclasses import dataclass, replace
from typing import Any

from rljob_worker.core.records import Example, Group, Sample, derive_seed
from rljob_worker.generation.base import Generator, Request, Sampling
from rljob_worker.rewards.rules import RuleRewards


@dataclass(frozen=True)
class Episodes:
    generator: Generator
    rewards: RuleRewards
    tokenizer: Any
    seed: int

    async def run(self, example: Example, samples_per_prompt: int, sampling: Sampling) -> Group:
        prompt = tuple(example.sequences[0].ids)
        seeds = (derive_seed(self.seed, example.epoch, example.row.id, index) for index in range(samples_per_prompt))
        completions = await self.generator.generate([Request(prompt, seed, sampling) for seed in seeds])
        samples = [
            Sample(
                token_ids=completion.token_ids,
                logprobs=completion.logprobs,
                versions=completion.versions,
                truncated=completion.finish == "length",
                text=self.tokenizer.decode(completion.token_ids, skip_special_tokens=True),
            )
            for completion in completions
        ]
        scores = await self.rewards.score(example.row, samples)
        return Group(example, tuple(replace(s, rewards=score) for s, score in zip(samples, scores, strict=True)))
