"""What is known of a batch's sequences without their tokens: enough for every rank to work out the same split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rljob_worker.core.records import Image


@dataclass(frozen=True)
class Outline:
    """Its tensors are per sequence."""

    loss_lengths: Tensor
    last_loss: Tensor  # the position of its last token with a loss, or 0
    group_prefix: Tensor  # how many first tokens all of its group have in common, at least
    batch_prefix: int  # the same for the whole batch, such as a system prompt

    @classmethod
    def of(
        cls,
        tokens: Sequence[NDArray],
        loss_masks: Sequence[NDArray],
        groups: list[list[int]],
        images: Sequence[tuple[Image, ...]] = (),
    ) -> Self:
        """`groups` has each group's sequence indices. Equal placeholders for different images are no prefix."""
        counts = [np.count_nonzero(mask) for mask in loss_masks]
        last = [len(mask) - 1 - mask[::-1].argmax() if n else 0 for mask, n in zip(loss_masks, counts, strict=True)]
        prefixes = np.zeros(len(tokens), np.int64)
        for members in groups:
            if not images or all(images[member] == images[members[0]] for member in members):
                prefixes[members] = common_prefix([tokens[member] for member in members])
        starts = [tokens[members[0]][: prefixes[members[0]]] for members in groups]
        common = common_prefix(starts) if groups and all(each == images[0] for each in images) else 0
        return cls(
            torch.tensor(counts, dtype=torch.long),
            torch.tensor(last, dtype=torch.long),
            torch.from_numpy(prefixes),
            common,
        )

    def select(self, chosen: Tensor) -> Self:
        return type(self)(
            self.loss_lengths[chosen], self.last_loss[chosen], self.group_prefix[chosen], self.batch_prefix
        )


def common_prefix(sequences: Sequence[NDArray]) -> int:
    length = min(map(len, sequences))
    for other in sequences[1:]:
        if (differs := sequences[0][:length] != other[:length]).any():
            length = int(differs.argmax())
    return length
