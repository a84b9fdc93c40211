"""Safetensors shards as bytes that are written and changed in place, a box at a time. No torch."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rljob_api.memory import SHARD_BYTES

INDEX_FILE = "model.safetensors.index.json"


class Box(NamedTuple):
    key: str
    start: tuple[int, ...]
    shape: tuple[int, ...]


class Form(NamedTuple):
    dtype: str  # as safetensors names it
    itemsize: int
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


def shard_name(number: int) -> str:
    return f"model-{number:05}.safetensors"


def write_index(folder: Path, weight_map: dict[str, str], total_size: int) -> None:
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=1))


def lay_out(forms: Mapping[str, Form], folder: Path) -> None:
    """Makes shards with room for these tensors."""
    shards: list[list[str]] = [[]]
    size = 0
    for key, form in forms.items():
        if size and size + form.nbytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(key)
        size += form.nbytes
    for number, keys in enumerate(shards, start=1):
        _make_shard({key: forms[key] for key in keys}, folder / shard_name(number))
    weight_map = {key: shard_name(number) for number, keys in enumerate(shards, start=1) for key in keys}
    write_index(folder, weight_map, sum(form.nbytes for form in forms.values()))


def _make_shard(forms: dict[str, Form], path: Path) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, form in sorted(forms.items(), key=lambda item: -item[1].itemsize):  # which aligns every tensor
        header[key] = {"dtype": form.dtype, "shape": form.shape, "data_offsets": [end, end := end + form.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(size := file.tell() + end)
        if hasattr(os, "posix_fallocate"):  # else a full disk would kill the process that writes through a map
            os.posix_fallocate(file.fileno(), 0, size)


class _Place(NamedTuple):
    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class ShardFiles:
    """A box's numbers come and go flat, as unsigned integers of their size. Threads may work on different boxes."""

    def __init__(self, folder: Path) -> None:
        self._places: dict[str, _Place] = {}
        for path in folder.glob("*.safetensors"):
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, path.stat().st_size)))
            header.pop("__metadata__", None)
            for key, entry in header.items():
                (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
                if end > begin:
                    dtype = np.dtype(f"<u{(end - begin) // math.prod(shape)}")
                    self._places[key] = _Place(path, 8 + length + begin, dtype, shape)

    def read(self, box: Box) -> np.ndarray:
        place = self._places[box.key]
        if (offset := _offset_of_run(box, place)) is None:
            return _mapped(box, place).flatten()
        return np.fromfile(place.path, place.dtype, math.prod(box.shape), offset=offset)

    def write(self, box: Box, numbers: np.ndarray | bytes) -> None:
        place = self._places[box.key]
        shaped = np.frombuffer(numbers, place.dtype).reshape(box.shape)
        if (offset := _offset_of_run(box, place)) is None:
            _mapped(box, place)[...] = shaped
            return
        with place.path.open("r+b") as file:
            file.seek(offset)
            file.write(shaped.data)


def _offset_of_run(box: Box, place: _Place) -> int | None:
    """If the box is one run of bytes. Then it needs no map, which costs a fault for every page."""
    first = next((axis for axis, size in enumerate(box.shape) if size > 1), len(box.shape))
    if box.shape[first + 1 :] != place.shape[first + 1 :]:
        return None
    before = sum(start * math.prod(place.shape[axis + 1 :]) for axis, start in enumerate(box.start))
    return place.offset + before * place.dtype.itemsize


def _mapped(box: Box, place: _Place) -> np.ndarray:
    whole = np.memmap(place.path, place.dtype, "r+", place.offset, place.shape)
    return whole[tuple(slice(start, start + size) for start, size in zip(box.start, box.shape, strict=True))]
