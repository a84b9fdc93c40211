"""Which pages of the cache each running sequence has. What a group's sequences start with is stored once."""

import heapq
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from rljob_worker.generation.builtin.sequence import Sequence

_LARGEST_PAGE = 256
_FEWEST_PAGES = 256  # so that a small cache is not lost to rounding


@dataclass(frozen=True)
class Seat:
    """Its first `shared` tokens lie in pages that it shares. Its own tokens begin on a new page."""

    shared: int
    pages: list[int]


class Pages:
    """A sequence gets pages for its whole length when it starts, so it never has to give way. Page 0 is nobody's."""

    def __init__(self, tokens: int) -> None:
        self.size = min(_LARGEST_PAGE, 1 << max(tokens // _FEWEST_PAGES, 1).bit_length() - 1)
        self.allowed = tokens // self.size
        self.highest = 0
        self.seats: dict[Sequence, Seat] = {}
        self._free: list[int] = []
        self._users: Counter[int] = Counter()

    def room(self, group: list[Sequence]) -> int:
        """How many of the group's first sequences fit."""
        shared = _shared(group)
        left = self.allowed - len(self._users) - self.needed(shared)
        for count, sequence in enumerate(group):
            if (left := left - self._own(sequence, shared)) < 0:
                return count
        return len(group)

    def seat(self, group: list[Sequence]) -> None:
        shared = _shared(group)
        common = self._take(self.needed(shared))
        for sequence in group:
            self.seats[sequence] = Seat(shared, common + self._take(self._own(sequence, shared)))
            self._users.update(self.seats[sequence].pages)

    def release(self, sequence: Sequence) -> None:
        for page in self.seats.pop(sequence).pages:
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                heapq.heappush(self._free, page)

    def filled(self, sequence: Sequence) -> list[int]:
        """The pages that hold its tokens so far, the last one included."""
        seat = self.seats[sequence]
        return seat.pages[: self.needed(seat.shared) + self.needed(len(sequence.tokens) - seat.shared)]

    def slots(self, sequence: Sequence) -> Tensor:
        """Where each of its tokens lies in the cache."""
        seat, positions = self.seats[sequence], torch.arange(len(sequence.tokens))
        padded = positions + (positions >= seat.shared) * (-seat.shared % self.size)
        return torch.tensor(seat.pages)[padded // self.size] * self.size + padded % self.size

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def _own(self, sequence: Sequence, shared: int) -> int:
        return self.needed(sequence.limit - 1 - shared)  # the last token is never read

    def _take(self, count: int) -> list[int]:
        reused = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        first, self.highest = self.highest + 1, self.highest + count - len(reused)
        return [*reused, *range(first, self.highest + 1)]


def _shared(group: list[Sequence]) -> int:
    # What the first and the last in alphabetical order have in common, all have.
    first, last = (end(sequence.tokens for sequence in group) for end in (min, max))
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))
