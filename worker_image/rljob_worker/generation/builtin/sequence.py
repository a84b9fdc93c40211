"""One sample while it is being generated."""

from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from rljob_worker.generation.base import Completion, Request

_Numbers = TypeVar("_Numbers", int, Tensor)


@dataclass(eq=False)
class Sequence:
    ticket: int
    request: Request
    tokens: list[int]
    limit: int  # the length at which it is cut off
    completion: Completion = field(default_factory=Completion)
    long: bool = False  # whether a model with two encodings of positions reads it in the second
    shift: int = 0  # from a token's index to its position, after images that take fewer positions than tokens

    def encoded(self, numbers: _Numbers) -> _Numbers:
        """Positions as the model takes them, or tokens as they are known in the cache."""
        return ~numbers if self.long else numbers

    @property
    def ended(self) -> bool:
        return self.completion.finish != "interrupted"
