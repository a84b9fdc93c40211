"""Where in a cache the keys lie that each row of a decoding step can see."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Extents:
    """`starts` and `counts` are [rows, pages]. A count is at most `longest`. Some of a row's may be 0."""

    starts: Tensor
    counts: Tensor
    longest: int
    prepared: dict[Any, Any] = field(default_factory=dict, repr=False)  # what a kernel keeps for the next layer

    def slots(self) -> tuple[Tensor, Tensor]:
        """[rows, pages * longest]: places in the cache, and which of them are read. The others are 0."""
        offsets = torch.arange(self.longest, device=self.starts.device)
        read = offsets < self.counts[..., None]
        return ((self.starts[..., None] + offsets) * read).flatten(1), read.flatten(1)
