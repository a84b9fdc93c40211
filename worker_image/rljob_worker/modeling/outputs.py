"""What a model gives to a loss. Never logits, so that the output layer can be chunked or sharded."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Literal

import torch
from torch import Tensor

# language: log-probabilities. value: a number before each token with a loss. score: numbers for a whole sequence.
Head = Literal["language", "value", "score"]


@dataclass(frozen=True)
class Wants:
    """What a language head computes beside log-probabilities."""

    entropy: bool = False
    logit_range: bool = False


LOGPROBS_ONLY = Wants()


def _nothing() -> Tensor:
    return torch.empty(0)


@dataclass(frozen=True)
class Outputs:
    """All are per token but `scores`, which is [sequences, labels]. What was not computed is empty."""

    logprobs: Tensor = field(default_factory=_nothing)
    entropies: Tensor = field(default_factory=_nothing)
    min_logits: Tensor = field(default_factory=_nothing)
    max_logits: Tensor = field(default_factory=_nothing)
    values: Tensor = field(default_factory=_nothing)
    scores: Tensor = field(default_factory=_nothing)

    @classmethod
    def of_head(cls, head: Head, numbers: Tensor) -> "Outputs":
        """From what a value or score head's linear layer gives."""
        return cls(values=numbers[:, 0].float()) if head == "value" else cls(scores=numbers.float())

    def map(self, change: Callable[[Tensor], Tensor]) -> "Outputs":
        return Outputs(**{name: change(getattr(self, name)) for name in OUTPUT_NAMES})


OUTPUT_NAMES = tuple(output.name for output in fields(Outputs))
