"""Which rows are in which batch. It holds no state, so a resume needs only the batch's number."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from rljob_api.spec import RLJobSpec
from rljob_worker.core.records import Example, derive_seed
from rljob_worker.data.dataset import Dataset
from rljob_worker.data.problems import DataError
from rljob_worker.data.sources import sources_of

_ROUNDS = 6


class Draw(NamedTuple):
    epoch: int  # with weights, each source has its own
    row: int


class Schedule:
    """Batches are stretches of one endless order of rows."""

    def __init__(self, dataset: Dataset, spec: RLJobSpec) -> None:
        self._dataset, self._size = dataset, spec.batch_size
        self._seed = spec.seed if spec.data.shuffle else None
        self._rows_per_epoch = len(dataset) - left_out_of_epoch(len(dataset), spec)
        self.batches_per_epoch = math.ceil(self._rows_per_epoch / self._size)
        self.total_steps = (spec.steps or (spec.epochs or 1) * self.batches_per_epoch) if len(dataset) else 0
        sources = sources_of(spec.data, "train") if len(dataset) else []
        self.source_rows = {source.name: range(0) for source in sources} | dataset.source_rows()
        self._weights = [Fraction(str(source.spec.weight)) for source in sources if source.spec.weight]
        for source in (each for each in sources if self._weights and not self.source_rows[each.name]):
            raise DataError(f"{source.field}: has a weight, but all of its rows were dropped. Remove the source.")

    def batch(self, number: int) -> list[Example]:
        return [self.example(*draw) for draw in self.draws(number)]

    def draws(self, number: int) -> list[Draw]:
        """A batch's rows. Numbers start at 0 and go on through as many epochs as it takes."""
        start = self._start(number)
        return list(itertools.islice(self._order(start), self._start(number + 1) - start))

    def example(self, epoch: int, row_id: int) -> Example:
        return replace(self._dataset[row_id], epoch=epoch)

    def _start(self, number: int) -> int:
        """A batch's place in the order."""
        if self._weights:
            return number * self._size
        epoch, index = divmod(number, self.batches_per_epoch)
        return epoch * self._rows_per_epoch + index * self._size

    def _order(self, start: int) -> Iterator[Draw]:
        if not self._weights:
            for epoch, place in (divmod(each, self._rows_per_epoch) for each in itertools.count(start)):
                yield self._draw(range(len(self._dataset)), epoch, place)
        sources = list(self.source_rows.values())
        for source, drawn in interleaved(self._weights, start):
            yield self._draw(sources[source], *divmod(drawn, len(sources[source])), source)

    def _draw(self, rows: range, epoch: int, place: int, *source: int) -> Draw:
        if self._seed is not None:
            place = shuffled(place, len(rows), derive_seed(self._seed, "order", epoch, *source))
        return Draw(epoch, rows[place])


def interleaved(weights: Sequence[Fraction], start: int) -> Iterator[tuple[int, int]]:
    """From the `start`th turn on: whose it is, and how many turns that source has had.

    A source's nth turn is due at (n + 1/2) / weight, so any stretch has close to its share, with no luck involved.
    """
    time = max(start - len(weights), 0) / sum(weights)  # fewer than `start` turns are due by then
    had = [math.floor(weight * time + Fraction(1, 2)) for weight in weights]

    def turns(source: int) -> Iterator[tuple[Fraction, int, int]]:
        return (((n + Fraction(1, 2)) / weights[source], source, n) for n in itertools.count(had[source]))

    merged = heapq.merge(*map(turns, range(len(weights))))
    return (turn[1:] for turn in itertools.islice(merged, start - sum(had), None))


def left_out_of_epoch(rows: int, spec: RLJobSpec) -> int:
    """An epoch's only batch is kept, however short."""
    return rows % spec.batch_size if spec.data.last_batch == "drop" and rows > spec.batch_size else 0


def shuffled(place: int, length: int, key: int) -> int:
    """One entry of a random permutation that is never held in memory.

    A Feistel network permutes the numbers below a power of four; it is applied until the result is in range.
    """
    half = max(3, math.ceil((length - 1).bit_length() / 2))
    while True:
        left, right = divmod(place, 1 << half)
        for round_number in range(_ROUNDS):
            left, right = right, left ^ derive_seed(key, round_number, right) % (1 << half)
        place = left << half | right
        if place < length:
            return place
