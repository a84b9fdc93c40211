"""The plain values that pass between data, generation, rewards and algorithms. No torch here."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

Conversation = list[dict[str, Any]]
Text = str | Conversation


@dataclass(frozen=True)
class Row:
    """A data row as it was understood. `columns` has the source's own columns, for reward functions."""

    id: int
    source: str
    prompt: Text
    completion: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    verbatim: bool = False  # text to continue as it is, never wrapped in a chat template
    where: str = ""  # its file and line, for messages
    padded: bool = False  # from Arrow, where a null in an object stands for a key that it lacks


@dataclass(frozen=True)
class Tokens:
    """One sequence. Where `loss_mask` is true, that token is predicted from those before it; never the first."""

    ids: list[int]
    loss_mask: list[bool]


@dataclass(frozen=True)
class Example:
    """A tokenized row: a prompt alone, a prompt with its completion, or the chosen and the rejected sequence."""

    row: Row
    sequences: tuple[Tokens, ...]
    epoch: int = 0


@dataclass(frozen=True)
class Sample:
    """A completion. `logprobs` and `versions` are the sampling policy's, one for each token."""

    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]  # the number of steps that the weights had been trained for
    truncated: bool
    text: str
    rewards: dict[str, float | None] = field(default_factory=dict)  # by name; None means "does not apply"


@dataclass(frozen=True)
class Group:
    """The samples of one prompt."""

    example: Example
    samples: tuple[Sample, ...]

    @property
    def prompt_ids(self) -> list[int]:
        return self.example.sequences[0].ids


def derive_seed(*parts: int | str) -> int:
    """63 bits that depend on nothing but the parts, so no random state needs saving."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
