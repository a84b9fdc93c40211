"""One sample while it is being generated."""

from dataclasses import dataclass, field

from rljob_worker.generation.base import Completion, Request


@dataclass(eq=False)
class Sequence:
    ticket: int
    request: Request
    tokens: list[int]
    limit: int  # the length at which it is cut off
    completion: Completion = field(default_factory=Completion)

    @property
    def ended(self) -> bool:
        return self.completion.finish != "interrupted"
