"""Reads single tensors from a model's folder, renamed and merged as transformers does when it loads them all."""

import copy
import json
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from rljob_api.errors import UserError
from rljob_worker.modeling.loading import explained

_Read = Callable[[], Tensor]


class StoredWeights:
    """Files are mapped only while a tensor from them lives, so a rank pays only for the part that it copies."""

    def __init__(self, folder: Path, model: Any, aliases: dict[str, str]) -> None:
        self._model = model
        self._plain: dict[str, _Read] = {}
        self._converted: dict[str, tuple[str, Any]] = {}
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        with explained(folder, "weights"):
            readers = dict(_readers(folder))
        for key in sorted(readers, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, aliases)
            if name not in aliases and key in aliases:
                name, pattern = key, None
            if name not in aliases:
                continue
            if pattern is None:
                if aliases[name] == name or aliases[name] not in self._plain:
                    self._plain[aliases[name]] = readers[key]
                continue
            if name not in self._converted:
                converter = copy.deepcopy(next(c for c in converters if pattern in c.source_patterns))
                for target in converter.target_patterns:
                    self._converted[name.replace(converter.target_patterns[0], target)] = name, converter
            self._converted[name][1].add_tensor(name, key, pattern, readers[key])

    def __contains__(self, name: str) -> bool:
        return name in self._plain or name in self._converted

    def read(self, name: str) -> Tensor:
        if name in self._plain:
            return self._plain[name]()
        first_name, converter = self._converted[name]
        made = copy.deepcopy(converter).convert(first_name, model=self._model, config=self._model.config)[name]
        return made[0] if isinstance(made, list) else made


def _readers(folder: Path) -> Iterator[tuple[str, _Read]]:
    for file in _files(folder):
        try:
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as opened:
                    yield from ((key, partial(_read_safetensors, file, key)) for key in opened.keys())  # noqa: SIM118
            else:
                yield from ((key, partial(_read_pickled, file, key)) for key in _pickled(file))
        except (SafetensorError, pickle.UnpicklingError, RuntimeError, FileNotFoundError) as error:
            raise UserError(f"cannot read {file}: {error}. Copy or download it again.", "InvalidModel") from None


def _files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / file for file in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    raise UserError(
        f"{folder} has no weights. Add model.safetensors, or set randomWeights: true to start from its config.",
        "InvalidModel",
    )


def _read_safetensors(file: Path, key: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def _pickled(file: Path) -> dict[str, Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=True)


def _read_pickled(file: Path, key: str) -> Tensor:
    return _pickled(file)[key]
