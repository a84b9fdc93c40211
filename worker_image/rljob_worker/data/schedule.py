"""Which rows are in which batch. It holds no state, so a resume needs only the batch's number."""

import math
from dataclasses import replace

from rljob_api.spec import RLJobSpec
from rljob_worker.core.records import Example, derive_seed
from rljob_worker.data.dataset import Dataset

_ROUNDS = 6


class Schedule:
    def __init__(self, dataset: Dataset, spec: RLJobSpec) -> None:
        self._dataset, self._size = dataset, spec.batch_size
        self._seed = spec.seed if spec.data.shuffle else None
        self._rows_per_epoch = len(dataset) - left_out_of_epoch(len(dataset), spec)
        self.batches_per_epoch = math.ceil(self._rows_per_epoch / self._size)
        self.total_steps = (spec.steps or (spec.epochs or 1) * self.batches_per_epoch) if len(dataset) else 0

    def batch(self, number: int) -> list[Example]:
        epoch, row_ids = self.rows(number)
        return [self.example(epoch, row_id) for row_id in row_ids]

    def rows(self, number: int) -> tuple[int, list[int]]:
        """A batch's epoch and rows. Numbers start at 0 and go on through as many epochs as it takes."""
        epoch, index = divmod(number, self.batches_per_epoch)
        places = range(index * self._size, min((index + 1) * self._size, self._rows_per_epoch))
        if self._seed is None:
            return epoch, list(places)
        key = derive_seed(self._seed, "order", epoch)
        return epoch, [shuffled(place, len(self._dataset), key) for place in places]

    def example(self, epoch: int, row_id: int) -> Example:
        return replace(self._dataset[row_id], epoch=epoch)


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
