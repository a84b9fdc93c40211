"""Which pages of the cache each sequence has. What sequences start with is stored once."""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rljob_worker.generation.builtin.prefixes import Prefixes
from rljob_worker.generation.builtin.sequence import Sequence

_LARGEST_PAGE = 256
_FEWEST_PAGES = 256  # so that a small cache is not lost to rounding


@dataclass(frozen=True)
class Seat:
    """Its first `shared` tokens lie in pages that it shares. Its own tokens begin on a new page."""

    shared: int
    pages: list[int]
    known: int  # its first tokens that a kept sequence has, or one before it in its group
    number: int  # the lowest that was free, from 1


class _Start(NamedTuple):
    """How a group begins. Of the kept pages with its `known` tokens, it shares the full ones and copies the other."""

    shared: int
    known: int
    full: list[int]
    partial: list[int]


class Pages:
    """A sequence gets pages for its whole length when it starts, so it never has to give way. Page 0 is nobody's.

    A sequence to keep is a group of its own, and shares only full pages, so that it has no gap. It is kept from the
    moment that it is seated: groups must be read in that order, and all of them before any more are seated.
    """

    def __init__(self, tokens: int, keeps: bool = True) -> None:
        self._keeps = keeps
        self.size = min(_LARGEST_PAGE, 1 << max(tokens // _FEWEST_PAGES, 1).bit_length() - 1)
        self.allowed = tokens // self.size
        self.highest = 0
        self.seats: dict[Sequence, Seat] = {}
        self.kept = Prefixes[list[int]](on_drop=lambda pages: self._let_go(pages, self._keepers))
        self._free: list[int] = []
        self._users: Counter[int] = Counter()
        self._keepers: Counter[int] = Counter()
        self._to_copy: dict[Sequence, list[int]] = {}

    def room(self, group: list[Sequence]) -> int:
        """How many of the group's first sequences fit, if all that is merely kept gives way."""
        shared, _, full, partial = self._start(group)
        borrowed = sum(page not in self._users for page in full + partial)
        left = self.allowed - len(self._users) - borrowed - (self.needed(shared) - len(full))
        for count, sequence in enumerate(group):
            if (left := left - self._own(sequence, shared)) < 0:
                return count
        return len(group)

    def seat(self, group: list[Sequence]) -> None:
        shared, known, full, partial = self._start(group)
        first = group[0]
        self._users.update(full + partial)  # so that making room does not free them
        if partial:
            self._to_copy[first] = partial
        common = full + self._take(self.needed(shared) - len(full))
        taken = {seat.number for seat in self.seats.values()}
        numbers = (number for number in itertools.count(1) if number not in taken)
        for sequence in group:
            pages = common + self._take(self._own(sequence, shared))
            self.seats[sequence] = Seat(shared, pages, known if sequence is first else shared, next(numbers))
            self._users.update(pages)
        self._let_go(full, self._users)
        if first.request.keep and self._reuses(first):
            self._keep(first, first.tokens)

    def release(self, sequence: Sequence) -> None:
        if sequence.request.keep and sequence.ended and self._reuses(sequence):
            self._keep(sequence, sequence.tokens[:-1])
        self._let_go(self.seats.pop(sequence).pages + self._to_copy.pop(sequence, []), self._users)

    def take_copies(self, sequences: list[Sequence]) -> dict[int, int]:
        """The slots to fill before these are read, each with its source. No source is itself among them."""
        copies: dict[int, int] = {}
        for sequence in sequences:
            for page in (partial := self._to_copy.pop(sequence, [])):
                seat = self.seats[sequence]
                index, count = divmod(seat.known, self.size)
                target, source = seat.pages[index] * self.size, page * self.size
                copies |= {target + n: copies.get(source + n, source + n) for n in range(count)}
            self._let_go(partial, self._users)
        return copies

    def filled(self, sequence: Sequence) -> list[int]:
        """The pages that hold its tokens so far, the last one included."""
        seat = self.seats[sequence]
        return seat.pages[: self.needed(seat.shared) + self.needed(len(sequence.tokens) - seat.shared)]

    def slots(self, sequence: Sequence, count: int | None = None) -> Tensor:
        """Where each of its tokens, or of so many first ones, lies in the cache."""
        seat, positions = self.seats[sequence], torch.arange(count or len(sequence.tokens))
        padded = positions + (positions >= seat.shared) * (-seat.shared % self.size)
        return torch.tensor(seat.pages)[padded // self.size] * self.size + padded % self.size

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def _start(self, group: list[Sequence]) -> _Start:
        first = group[0]
        shared = len(first.tokens) if len(group) == 1 else _shared(group)
        closest = self.kept.closest(_named(first, first.tokens)) if self._reuses(first) else None
        length, pages = closest or (0, [])
        # A last token is read even if it is kept, for its logits.
        known = min(length, shared, *(len(sequence.tokens) - 1 for sequence in group))
        full = known // self.size
        shared = full * self.size if first.request.keep else shared
        return _Start(shared, known, pages[:full], pages[full : self.needed(known)])

    def _reuses(self, sequence: Sequence) -> bool:
        """Tokens alone do not tell two images apart."""
        return self._keeps and not sequence.request.images

    def _own(self, sequence: Sequence, shared: int) -> int:
        return self.needed(sequence.limit - 1 - shared)  # the last token is never read

    def _keep(self, sequence: Sequence, tokens: list[int]) -> None:
        pages = self.seats[sequence].pages[: self.needed(len(tokens))]
        self._keepers.update(pages)
        self.kept.add(_named(sequence, tokens), pages)

    def _take(self, count: int) -> list[int]:
        while self.kept and self.highest - len(self._free) + count > self.allowed:
            self.kept.drop_oldest()
        reused = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
        first, self.highest = self.highest + 1, self.highest + count - len(reused)
        return [*reused, *range(first, self.highest + 1)]

    def _let_go(self, pages: list[int], holders: Counter[int]) -> None:
        for page in pages:
            holders[page] -= 1
            if not holders[page]:
                del holders[page]
                if page not in self._users and page not in self._keepers:
                    heapq.heappush(self._free, page)


def _named(sequence: Sequence, tokens: list[int]) -> list[int]:
    return list(map(sequence.encoded, tokens)) if sequence.long else tokens


def _shared(group: list[Sequence]) -> int:
    # What the first and the last in alphabetical order have in common, all have.
    first, last = (end(sequence.tokens for sequence in group) for end in (min, max))
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))
