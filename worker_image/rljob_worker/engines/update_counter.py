"""What an optimizer remembers beside its tensors: how many updates it made, and float16's loss scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Lower than is usual: a skipped update wastes a whole step's generation.
INITIAL_LOSS_SCALE = 4096
LOSS_SCALE_GROWTH_INTERVAL = 200


@dataclass
class UpdateCounter:
    """Under float16, the loss is scaled so that small gradients survive. An overflow halves the scale."""

    scales: bool
    loss_scale: float = INITIAL_LOSS_SCALE
    growth_interval: int = LOSS_SCALE_GROWTH_INTERVAL
    updates: int = 0
    since_rescale: int = 0

    @property
    def factor(self) -> float:
        return self.loss_scale if self.scales else 1.0

    def record(self, updated: bool) -> None:
        self.updates += updated
        if self.scales:
            self.since_rescale = (self.since_rescale + 1) % self.growth_interval if updated else 0
            if not self.since_rescale:
                self.loss_scale = self.loss_scale * 2 if updated else max(self.loss_scale / 2, 1.0)

    def as_tensor(self) -> Tensor:
        return torch.tensor([self.updates, self.loss_scale, self.since_rescale], dtype=torch.float64)

    def load(self, saved: Tensor) -> None:
        updates, self.loss_scale, since_rescale = saved.tolist()
        self.updates, self.since_rescale = int(updates), int(since_rescale)
