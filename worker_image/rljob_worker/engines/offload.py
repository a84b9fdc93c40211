"""Frees a frozen model's device memory between its calls."""

from collections.abc import Iterable

import torch
from torch import Tensor


class HostCopy:
    """Works on storages, so that whatever a backend has built around the tensors stays valid."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._storages = list({t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}.values())
        self._copies = [
            torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
            .untyped_storage()
            .copy_(storage)
            for storage in self._storages
        ]
        self._released = False

    def release(self) -> None:
        for storage in self._storages:
            storage.resize_(0)
        self._released = True

    def restore(self) -> None:
        if self._released:
            for storage, copy in zip(self._storages, self._copies, strict=True):
                storage.resize_(copy.nbytes())
                storage.copy_(copy, non_blocking=True)
        self._released = False
