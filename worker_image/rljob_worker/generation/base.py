"""The Generator interface: token ids in; token ids, log-probabilities and versions out."""

from dataclasses import dataclass, field
from typing import Literal, Protocol


@dataclass(frozen=True)
class Sampling:
    """`stop_token_ids` is complete: it includes the model's end tokens. The token that ends a completion is kept."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """One sample. `generated` is what it had when it was interrupted; it counts toward `max_new_tokens`."""

    prompt: tuple[int, ...]
    seed: int
    sampling: Sampling
    generated: tuple[int, ...] = ()


@dataclass
class Completion:
    """The tokens after the request's own. A log-probability is after temperature and before top-p or top-k."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Literal["stop", "length", "interrupted"] = "interrupted"


class Generator(Protocol):
    async def generate(self, requests: list[Request]) -> list[Completion]:
        """Samples that share a prompt go in one call, so that it is computed once."""
