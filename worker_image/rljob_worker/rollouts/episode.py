"""An episode: one data row becomes the scored samples of one group."""

from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from rljob_api.errors import UserError
from rljob_worker.core.records import Example, Row, Sample, Trace, derive_seed
from rljob_worker.generation.base import Completion, Request, Sampling
from rljob_worker.rewards.rules import RuleRewards

Generate = Callable[[list[Request]], Awaitable[list[Completion]]]


@dataclass(frozen=True)
class Task:
    row: Row
    epoch: int
    prompt: array
    samples: int
    sampling: Sampling
    wants_experts: bool = False

    @classmethod
    def of(cls, example: Example, samples: int, sampling: Sampling, wants_experts: bool = False) -> Self:
        return cls(example.row, example.epoch, array("i", example.sequences[0].ids), samples, sampling, wants_experts)


def check_experts(request: Request, completion: Completion) -> None:
    """Training on without them would look like routing replay and not be it."""
    if request.experts_from is None or not completion.token_ids:
        return
    positions = len(request.prompt) + len(request.generated) + len(completion.token_ids) - 1 - request.experts_from
    if not completion.experts or len(completion.experts) % positions:
        raise UserError(
            f"spec.algorithm.routingReplay: the generator named {len(completion.experts)} experts for {positions} "
            "tokens. It needs a mixture of experts, and a generator that reports its choices. Remove it."
        )


@dataclass(frozen=True)
class Rules:
    """What all of a job's episodes go by."""

    tokenizer: Any  # with the job's chat template
    end_tokens: tuple[int, ...]
    context_tokens: int | None
    seed: int


class Episodes(Protocol):
    async def start(self) -> None:
        """Raises on what can never work."""

    async def run(self, task: Task, generate: Generate) -> tuple[Sample, ...]: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class SingleTurns:
    rules: Rules
    rewards: RuleRewards

    async def start(self) -> None:
        """It needs nothing."""

    async def run(self, task: Task, generate: Generate) -> tuple[Sample, ...]:
        seeds = (derive_seed(self.rules.seed, task.epoch, task.row.id, index) for index in range(task.samples))
        first = Request(task.prompt, 0, task.sampling, images=task.row.images)
        first = replace(first, experts_from=0 if task.wants_experts else None)
        completions = await generate([replace(first, seed=seed) for seed in seeds])
        for completion in completions:
            check_experts(first, completion)
        samples = [
            Sample(
                traces=(Trace.completing(task.prompt, each.token_ids, each.logprobs, each.versions, each.experts),),
                truncated=each.finish == "length",
                text=self.rules.tokenizer.decode(each.token_ids.tolist(), skip_special_tokens=True),
            )
            for each in completions
        ]
        scores = await self.rewards.score(task.row, samples)
        return tuple(replace(sample, rewards=score) for sample, score in zip(samples, scores, strict=True))

    async def close(self) -> None:
        """It holds nothing."""
