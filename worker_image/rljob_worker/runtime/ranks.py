"""This process's place among the ranks, and the small agreements that they make over gloo."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")

# A rank may wait as long as a step or a download takes. Noticing a stall is the supervisor's job.
TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """`Ranks()` is one CPU rank with no process group. Every method is a collective."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    control: dist.ProcessGroup | None = None  # always gloo, so that waiting never holds a GPU

    @classmethod
    def join(cls, store: dist.Store, rank: int, size: int, local_rank: int, accelerator: str = "cpu") -> Self:
        device = torch.device("cuda", local_rank) if accelerator == "cuda" else torch.device("cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # For models that use their own attention. cuDNN's would make a new plan for every length.
            torch.backends.cuda.enable_cudnn_sdp(False)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        return cls(rank, size, local_rank, device, dist.new_group(backend="gloo", timeout=TIMEOUT))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: _T) -> list[_T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: _T) -> _T:
        """Rank 0's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(flag))

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.control)
