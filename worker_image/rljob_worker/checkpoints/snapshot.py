"""Copies a checkpoint's tensors to host memory, where training does not go on to change them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map

_ALIGNMENT = 256


class Snapshot(dict[str, Any]):
    copied: torch.cuda.Event | None = None  # what to wait for before reading it


def snapshot(state: dict[str, Any]) -> Snapshot:
    """From a GPU the copy is only queued, ahead of whatever trains next, and it overwrites the last snapshot."""
    sizes = [_aligned(own.nbytes) for own in map(_own_part, tree_leaves(state)) if own.is_cuda]
    rooms = iter(_pinned(sum(sizes)).split(sizes) if sizes else ())

    def copy(own: Tensor) -> Tensor:
        if not own.is_cuda:
            return own.clone()
        return next(rooms)[: own.nbytes].view(own.dtype).view(own.shape).copy_(own, non_blocking=True)

    taken = Snapshot(tree_map(lambda tensor: _with_own_part(tensor, copy), state))
    if sizes:
        taken.copied = torch.cuda.Event()
        taken.copied.record()
    return taken


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _with_own_part(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    own = change(_own_part(tensor))
    # `from_local` would move the shard back to its mesh's device.
    return DTensor(own, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else own


@cache
def _pinned(size: int) -> Tensor:
    """Pinning is slow, so it is done once. torch's own allocator would round each tensor up to a power of two."""
    memory = torch.empty(size, dtype=torch.uint8)
    torch.cuda.check_error(int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size, 0)))
    return memory
