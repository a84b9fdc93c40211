"""Merges a LoRA job's adapters into a server's copy of the weights."""

from pathlib import Path

import torch

from rljob_worker.weights.layout import ShardFiles
from rljob_worker.weights.pieces import Piece
from rljob_worker.weights.shards import as_integers, mapped_tensors


def merge_adapters(adapters: Path, base: Path, folder: Path) -> None:
    """`KEY.up @ KEY.down` is what is added to `KEY`. Always from the base, so that no rounding adds up."""
    sides, files = dict(mapped_tensors(adapters)), ShardFiles(folder)
    for key, weight in mapped_tensors(base):
        if f"{key}.up" not in sides:
            continue
        up, down = sides.pop(f"{key}.up").float(), sides.pop(f"{key}.down").float()
        for piece in Piece.of(key, weight).cut_small():
            rows, columns = (slice(at, at + size) for at, size in zip(piece.start, piece.values.shape, strict=True))
            merged = torch.addmm(piece.values.float(), up[rows], down[:, columns])
            files.write(piece.box, as_integers(merged, weight.dtype))
    if sides:
        raise KeyError(f"the weights have no place for the adapter {min(sides)}")
