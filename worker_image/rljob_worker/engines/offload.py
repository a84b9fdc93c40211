"""Frees a frozen model's device memory between its calls. A GPU's weights wait in host memory, a CPU's in a file."""

import ctypes
import logging
import tempfile
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

log = logging.getLogger(__name__)


class Offloaded:
    """Works on storages, so that whatever a backend has built around the tensors stays valid."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        storages = list({t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}.values())
        try:
            self._copy: _Copy = _FileCopy(storages) if device.type == "cpu" else _HostCopy(storages)
        except OSError as error:
            log.warning("A frozen model stays in memory: %s. Set TMPDIR to a folder with room for it.", error)
            self._copy, storages = _HostCopy([]), []
        self._sizes = [(storage, storage.nbytes()) for storage in storages]
        self._released = False

    def release(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)
        self._released = True

    def restore(self) -> None:
        if self._released:
            self._copy.fill([storage.resize_(size) for storage, size in self._sizes])
        self._released = False


class _Copy(Protocol):
    def fill(self, storages: list[UntypedStorage]) -> None: ...


class _HostCopy:
    def __init__(self, storages: list[UntypedStorage]) -> None:
        self._copies = [
            torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
            .untyped_storage()
            .copy_(storage)
            for storage in storages
        ]

    def fill(self, storages: list[UntypedStorage]) -> None:
        for storage, copy in zip(storages, self._copies, strict=True):
            storage.copy_(copy, non_blocking=True)


class _FileCopy:
    """The file has no name, so it goes with the process, however that ends."""

    def __init__(self, storages: list[UntypedStorage]) -> None:
        self._file = tempfile.TemporaryFile(prefix="rljob-weights-")  # noqa: SIM115
        self._file.writelines(map(_bytes_of, storages))
        self._file.flush()

    def fill(self, storages: list[UntypedStorage]) -> None:
        self._file.seek(0)
        for storage in storages:
            self._file.readinto(_bytes_of(storage))


def _bytes_of(storage: UntypedStorage) -> memoryview:
    """Not through NumPy, after which torch refuses to resize a storage."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
