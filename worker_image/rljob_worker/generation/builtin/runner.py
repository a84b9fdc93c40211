"""What the decoder asks of a way to get the running sequences' next logits."""

from typing import Protocol

from torch import Tensor

from rljob_worker.generation.builtin.sequence import Sequence


class Runner(Protocol):
    @property
    def cache_bytes(self) -> int:
        """What it holds even while nothing runs."""

    def room(self, group: list[Sequence]) -> int:
        """How many of the group's first sequences can start beside those that have."""

    def seat(self, group: list[Sequence]) -> None: ...

    def release(self, sequence: Sequence) -> None:
        """One that has ended stays in the cache if its request asks for that, until the room is needed."""

    def forget(self) -> None:
        """Drops all that is kept."""

    def known(self, group: list[Sequence]) -> int:
        """How many first tokens of a group that was just seated need no reading."""

    def prefill(self, groups: list[list[Sequence]]) -> tuple[Tensor, int]:
        """Reads groups that were just seated, in that order. It also tells how many tokens that took."""

    def decode(self, sequences: list[Sequence]) -> Tensor:
        """Reads each one's last token."""
