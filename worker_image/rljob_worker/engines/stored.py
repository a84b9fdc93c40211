"""Reads single tensors from a model's folder, renamed and merged as transformers does when it loads them all."""

import os
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rljob_api.errors import UserError
from rljob_worker.modeling.loading import explained
from rljob_worker.weights.files import weight_files
from rljob_worker.weights.names import Names


class StoredTensors:
    """By the files' own keys. A file is mapped only while a tensor from it lives, so a rank pays for what it copies."""

    def __init__(self, folder: Path) -> None:
        with explained(folder, "weights"):
            names = weight_files(os.listdir(folder), lambda name: (folder / name).read_bytes())
            if not names:
                raise UserError(
                    f"{folder} has no weights. Add model.safetensors, or set randomWeights: true to start from its "
                    "config.",
                    "InvalidModel",
                )
            found = [(key, shape, folder / name) for name in names for key, shape in _shapes(folder / name)]
        self.shapes = {key: shape for key, shape, _ in found}
        self._files = {key: file for key, _, file in found}

    def read(self, key: str) -> Tensor:
        if (file := self._files[key]).suffix != ".safetensors":
            return _pickled(file)[key]
        with safe_open(file, "pt") as opened:
            return opened.get_tensor(key)


class StoredWeights:
    """By the names in memory."""

    def __init__(self, folder: Path, model: Any, aliases: dict[str, str]) -> None:
        self._folder, self._model, self._tensors = folder, model, StoredTensors(folder)
        self._names = Names(self._tensors.shapes, model, aliases)

    def __contains__(self, name: str) -> bool:
        return name in self._names.plain or name in self._names.converted

    def read(self, name: str) -> Tensor:
        if name in self._names.plain:
            return self._tensors.read(self._names.plain[name][0])
        return self._names.converted[name].load(self._tensors.read, self._model)[name]

    def read_expert(self, name: str, shape: torch.Size, expert: int) -> Tensor:
        """One expert of a weight that stacks them in this shape. Where the files allow it, no other is read."""
        conversion = self._names.converted.get(name)
        if conversion and all(len(keys) == shape[0] for keys in conversion.keys.values()):
            own = replace(conversion, keys={pattern: [keys[expert]] for pattern, keys in conversion.keys.items()})
            stack, shape, expert = own.load(self._tensors.read, self._model)[name], torch.Size([1, *shape[1:]]), 0
        else:
            stack = self.read(name)
        if stack.shape != shape:
            raise UserError(
                f"{name} in {self._folder} does not have the shape that its config.json gives. "
                "Use files that belong together.",
                "InvalidModel",
            )
        return stack[expert]


def _shapes(file: Path) -> Iterator[tuple[str, torch.Size]]:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                yield from ((key, torch.Size(opened.get_slice(key).get_shape())) for key in opened.offset_keys())
        else:
            yield from ((key, tensor.shape) for key, tensor in _pickled(file).items())
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, FileNotFoundError) as error:
        raise UserError(f"cannot read {file}: {error}. Copy or download it again.", "InvalidModel") from None


def _pickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
