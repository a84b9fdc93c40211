"""The plain values that pass between data, generation, rewards and algorithms. No torch here."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Conversation = list[dict[str, Any]]
Text = str | Conversation


@dataclass(frozen=True)
class Image:
    """An image file's bytes. It stays encoded until a model is about to see it."""

    data: bytes = field(repr=False)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()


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
    images: tuple[Image, ...] = ()  # in the order in which the model sees them
    # For each: "prompt" or "completion", the turn in that, and how many of the turn's characters come before it.
    image_places: tuple[tuple[str, int, int], ...] = ()
    split: str = "train"  # or eval: the list of spec.data that its source is in
    rewards: list[str] | None = None  # the names of those that its source is scored by, if not all

    def takes(self, reward: str) -> bool:
        return self.rewards is None or reward in self.rewards


@dataclass(frozen=True)
class Tokens:
    """One sequence. Where `loss_mask` is true, that token is predicted from those before it; never the first."""

    ids: list[int]
    loss_mask: list[bool]
    images: tuple[Image, ...] = ()  # in order. `ids` has their placeholders, as the processor lays them out


@dataclass(frozen=True)
class Example:
    """A tokenized row: a prompt alone, a prompt with its completion, or the chosen and the rejected sequence."""

    row: Row
    sequences: tuple[Tokens, ...]
    epoch: int = 0


@dataclass(frozen=True, eq=False)
class Trace:
    """One sequence of an episode, with its prompt. The tokens with a loss are those that the model sampled."""

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]  # this and the next are the sampling policy's, one for each token with a loss
    versions: NDArray[np.signedinteger]  # the number of steps that the weights had been trained for
    experts: NDArray[np.int16] | None = None  # those that the generator chose, in a row for each id but the last

    @classmethod
    def completing(
        cls, prompt: ArrayLike, token_ids: ArrayLike, logprobs: ArrayLike, versions: ArrayLike, experts: ArrayLike = ()
    ) -> Self:
        given, sampled = np.asarray(prompt, np.int32), np.asarray(token_ids, np.int32)
        loss_mask = np.repeat([False, True], [len(given), len(sampled)])
        ids = np.concatenate([given, sampled])
        return cls(ids, loss_mask, np.asarray(logprobs, np.float32), narrowed(versions), in_rows(experts, len(ids)))


@dataclass(frozen=True)
class ToolCall:
    tool: str
    failed: bool
    seconds: float | None  # unknown where a program runs it


ENDINGS = ("answer", "tool", "maxTurns", "maxTokens", "broken")
_MARKS = ("trained", "sequence")


@dataclass(frozen=True)
class Episode:
    """An agent's conversation. What the model sampled is marked `trained`, and what is past the first `sequence`."""

    prompt: Conversation
    messages: Conversation  # those after the prompt
    calls: tuple[ToolCall, ...]
    ending: str
    seconds: float
    problem: str | None = None  # why it broke
    environment: str | None = None  # where that can be reached, until the rewards are in

    @property
    def unmarked(self) -> Conversation:
        return [{key: value for key, value in message.items() if key not in _MARKS} for message in self.messages]


@dataclass(frozen=True)
class Sample:
    """An episode's result. It has a further trace wherever the model was shown a history that had been rewritten."""

    traces: tuple[Trace, ...]
    truncated: bool
    text: str
    rewards: dict[str, float | None] = field(default_factory=dict)  # by name; None means "does not apply"
    episode: Episode | None = None

    @property
    def broken(self) -> str | None:
        """Why it says nothing about the model."""
        return self.episode.problem if self.episode else None

    @property
    def length(self) -> int:
        """In sampled tokens, as the next three are."""
        return sum(len(trace.logprobs) for trace in self.traces)

    @property
    def token_ids(self) -> NDArray[np.int32]:
        return _joined([trace.ids[trace.loss_mask] for trace in self.traces], np.int32)

    @property
    def logprobs(self) -> NDArray[np.float32]:
        return _joined([trace.logprobs for trace in self.traces], np.float32)

    @property
    def versions(self) -> NDArray[np.int32]:
        return _joined([trace.versions for trace in self.traces], np.int32)


@dataclass(frozen=True)
class Group:
    """The samples of one prompt."""

    example: Example
    samples: tuple[Sample, ...]

    @property
    def prompt_ids(self) -> list[int]:
        return self.example.sequences[0].ids


def _joined(arrays: list[NDArray], dtype: type[np.generic]) -> NDArray:
    return arrays[0].astype(dtype, copy=False) if len(arrays) == 1 else np.concatenate([np.empty(0, dtype), *arrays])


def narrowed(versions: ArrayLike) -> NDArray[np.signedinteger]:
    """In 16 bits if they fit: the first rank holds every batch that is sampled ahead."""
    wide = np.asarray(versions, np.int32)
    return wide.astype(np.int16) if wide.max(initial=0) < 1 << 15 else wide


def in_rows(experts: ArrayLike, tokens: int) -> NDArray[np.int16] | None:
    """A sequence's flat record of experts as `Trace.experts`."""
    flat = np.asarray(experts, np.int16)
    return flat.reshape(tokens - 1, -1) if flat.size else None


def derive_seed(*parts: int | str) -> int:
    """63 bits that depend on nothing but the parts, so no random state needs saving."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
