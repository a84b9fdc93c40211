"""The token sequences whose keys and values are kept, and which of them a new one has most in common with."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rljob_worker.core.outline import common_prefix

_Held = TypeVar("_Held")


class Match(NamedTuple, Generic[_Held]):
    length: int
    held: _Held


class Prefixes(Generic[_Held]):
    """None of them starts with another. `on_drop` gets what was held for one that goes."""

    def __init__(self, on_drop: Callable[[_Held], None] = lambda _: None) -> None:
        self._on_drop = on_drop
        self._by_age: OrderedDict[bytes, _Held] = OrderedDict()
        self._sorted: list[bytes] = []  # here, none has more in common with a sequence than one of its neighbours

    def __len__(self) -> int:
        return len(self._sorted)

    def __iter__(self) -> Iterator[_Held]:
        return iter(self._by_age.values())

    def add(self, tokens: list[int], held: _Held) -> None:
        key = _key(tokens)
        for other in self._neighbours(key):
            if other.startswith(key):
                self._by_age.move_to_end(other)
                self._on_drop(held)
                return
            if key.startswith(other):
                self._on_drop(self._pop(other))
        self._sorted.insert(bisect_left(self._sorted, key), key)
        self._by_age[key] = held

    def closest(self, tokens: list[int]) -> Match[_Held] | None:
        if not self:
            return None
        key = _key(tokens)
        lengths = {
            other: common_prefix([np.frombuffer(each, np.intc) for each in (key, other)])
            for other in self._neighbours(key)
        }
        best = max(lengths, key=lengths.__getitem__)
        return Match(lengths[best], self._by_age[best])

    def take(self, tokens: list[int]) -> _Held | None:
        """Hands over the one that `tokens` starts with."""
        key = _key(tokens)
        return next((self._pop(other) for other in self._neighbours(key) if key.startswith(other)), None)

    def drop_oldest(self) -> None:
        self._on_drop(self._pop(next(iter(self._by_age))))

    def clear(self) -> None:
        while self:
            self.drop_oldest()

    def _neighbours(self, key: bytes) -> list[bytes]:
        place = bisect_left(self._sorted, key)
        return self._sorted[max(place - 1, 0) : place + 1]

    def _pop(self, key: bytes) -> _Held:
        del self._sorted[bisect_left(self._sorted, key)]
        return self._by_age.pop(key)


def _key(tokens: list[int]) -> bytes:
    return array("i", tokens).tobytes()
