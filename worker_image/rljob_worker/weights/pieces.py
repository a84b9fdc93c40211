"""A block of a tensor: what one rank holds of it, and the unit in which weights are compared and patched."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from rljob_worker.weights.layout import Box

_MOST_NUMBERS = 1 << 20  # so that a piece stays in a core's cache while it is worked on


class Piece(NamedTuple):
    name: str
    whole: tuple[int, ...]  # the tensor's shape
    start: tuple[int, ...]
    values: Tensor

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Piece":
        return cls(name, tuple(tensor.shape), (0,) * tensor.dim(), tensor)

    @property
    def box(self) -> Box:
        return Box(self.name, self.start, tuple(self.values.shape))

    def cut_small(self, along: int = 0) -> Iterator["Piece"]:
        """Views that cover it. An empty piece has none."""
        if self.values.numel() <= _MOST_NUMBERS:
            yield from [self] if self.values.numel() else []
            return
        rows = max(1, _MOST_NUMBERS // math.prod(self.values.shape[along + 1 :]))
        for index, values in enumerate(self.values.split(rows, along)):
            start = (*self.start[:along], self.start[along] + index * rows, *self.start[along + 1 :])
            yield from self._replace(start=start, values=values).cut_small(along + 1)
