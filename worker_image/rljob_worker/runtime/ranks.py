"""This process's place among the ranks, and what they tell each other over gloo."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rljob_worker.runtime.frames import decode_whole, encode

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

    def for_another_thread(self) -> Self:
        """Its collectives must not interleave with this one's, so they have a group of their own."""
        return replace(self, control=dist.new_group(backend="gloo", timeout=TIMEOUT) if self.size > 1 else None)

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
        if self.size == 1:
            return value
        if self.is_first:
            content = _as_bytes(value)
            for tensor in (torch.tensor(len(content)), content):
                dist.broadcast(tensor, src=0, group=self.control)
            return value
        dist.broadcast(size := torch.tensor(0), src=0, group=self.control)
        dist.broadcast(content := torch.empty(int(size), dtype=torch.uint8), src=0, group=self.control)
        return decode_whole(content.numpy().data)

    def gather(self, value: _T) -> list[_T]:
        """On rank 0 every rank's value, and elsewhere none."""
        if not self.is_first:
            content = _as_bytes(value)
            self.swap({0: [torch.tensor([len(content)]), content]}, {})
            return []
        sizes = {rank: [torch.tensor([0])] for rank in range(1, self.size)}
        self.swap({}, sizes)
        contents = {rank: [torch.empty(int(size), dtype=torch.uint8)] for rank, (size,) in sizes.items()}
        self.swap({}, contents)
        return [value, *(decode_whole(content.numpy().data) for (content,) in contents.values())]

    def swap(self, outgoing: Mapping[int, list[Tensor]], incoming: Mapping[int, list[Tensor]]) -> None:
        """Sends host tensors to some ranks, and fills others from some. Only those ranks need take part."""
        transfers = [
            transfer
            for start, by_rank in ((dist.irecv, incoming), (dist.isend, outgoing))
            for rank, tensors in by_rank.items()
            for tensor in tensors
            if tensor.numel() and (transfer := start(tensor, rank, self.control))
        ]
        for transfer in transfers:
            transfer.wait()

    def sum(self, values: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(values, group=self.control)
        return values

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(flag))

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.control)


def _as_bytes(value: object) -> Tensor:
    return torch.frombuffer(bytearray().join(encode(value)), dtype=torch.uint8)
