"""The lossless difference between two versions. Numbers count as unsigned integers, so every bit matters. No torch."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import msgpack
import numpy as np
import pyarrow
import xxhash

from rljob_worker.weights.inventory import BrokenWeights
from rljob_worker.weights.layout import Box, ShardFiles

DIFFERENCE_FILE = "difference.msgpack"  # a Change for each box of the model, one after the other
_DENSE_SHARE = 0.3  # with more changed than this, positions cost more than zeros do
_BOXES_AT_ONCE = 256
_GAP = np.dtype("<u4")


class Change(NamedTuple):
    box: Box
    kind: Literal["sparse", "dense", "whole"]
    changed: int
    data: bytes
    checksum: bytes  # of the box afterwards, from the rank that trains it


def whole_change(box: Box, new: np.ndarray) -> Change:
    return Change(box, "whole", len(new), new.tobytes(), xxhash.xxh3_128_digest(new.data))


def compare(box: Box, old: np.ndarray, new: np.ndarray) -> Change:
    differs = old != new
    count, checksum = int(np.count_nonzero(differs)), xxhash.xxh3_128_digest(new.data)
    if count > _DENSE_SHARE * len(new):
        change = Change(box, "dense", count, _pack(_fold_sign(new - old)), checksum)
    else:
        places = np.flatnonzero(differs)
        gaps, steps = np.diff(places, prepend=0).astype(_GAP), _fold_sign(new[places] - old[places])
        change = Change(box, "sparse", count, _pack(gaps, steps) if count else b"", checksum)
    return change if len(change.data) < new.nbytes else whole_change(box, new)


def apply_difference(difference: Path, folder: Path, threads: int) -> None:
    """In place. After an exception the folder holds no version at all."""
    changes = _read(difference / DIFFERENCE_FILE)
    with ThreadPoolExecutor(threads) as pool:
        apply = partial(_apply, ShardFiles(folder))
        while some := list(islice(changes, _BOXES_AT_ONCE)):
            list(pool.map(apply, some))


def _read(path: Path) -> Iterator[Change]:
    with path.open("rb") as file:
        for box, *rest in msgpack.Unpacker(file, use_list=False):
            yield Change(Box(*box), *rest)


def _apply(files: ShardFiles, change: Change) -> None:
    numbers = files.read(change.box)
    if change.kind == "whole":
        numbers = np.frombuffer(change.data, numbers.dtype)
    elif change.kind == "dense":
        numbers += _unfold_sign(*_unpack(change.data, len(numbers), numbers.dtype))
    elif change.changed:
        gaps, steps = _unpack(change.data, change.changed, _GAP, numbers.dtype)
        numbers[gaps.cumsum(dtype=np.intp)] += _unfold_sign(steps)
    if xxhash.xxh3_128_digest(numbers.data) != change.checksum:
        raise BrokenWeights(f"{change.box.key} does not match the trainer's checksum once it is patched.")
    if change.data:
        files.write(change.box, numbers)


def _fold_sign(steps: np.ndarray) -> np.ndarray:
    """0, -1, 1, -2 become 0, 1, 2, 3. Most weights move to a neighbouring value, so the high bytes are then zero."""
    folded: np.ndarray = (steps << 1) ^ -(steps >> (8 * steps.itemsize - 1))
    return folded


def _unfold_sign(folded: np.ndarray) -> np.ndarray:
    steps: np.ndarray = (folded >> 1) ^ -(folded & 1)
    return steps


def _pack(*arrays: np.ndarray) -> bytes:
    """All first bytes, then all second bytes and so on, since those of one place are alike."""
    planes = [array.view(np.uint8)[place :: array.itemsize] for array in arrays for place in range(array.itemsize)]
    return bytes(pyarrow.compress(np.concatenate(planes), "zstd", asbytes=True))


def _unpack(data: bytes, count: int, *dtypes: np.dtype) -> list[np.ndarray]:
    size = count * sum(dtype.itemsize for dtype in dtypes)
    planes = iter(np.frombuffer(pyarrow.decompress(data, size, "zstd", asbytes=True), np.uint8).reshape(-1, count))
    return [np.stack(list(islice(planes, dtype.itemsize)), axis=1).view(dtype).ravel() for dtype in dtypes]
