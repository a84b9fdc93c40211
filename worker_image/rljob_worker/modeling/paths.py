"""Which tokens of a pack make up each sequence."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Path = list[range]  # a sequence's places in the pack, in its own order


class Run(NamedTuple):
    """A sequence in a pack. Only its `own` last tokens stand there: the `shared` first are those of the one before."""

    own: int
    shared: int = 0


def paths_of(runs: Iterable[Run]) -> list[Path]:
    """The last range of each is its own tokens, even if it has none."""
    paths: list[Path] = [[]]
    end = 0
    for run in runs:
        paths.append([*section(paths[-1], 0, run.shared), range(end, end := end + run.own)])
    return paths[1:]


def section(path: Path, first: int, end: int) -> Path:
    """The places of a sequence's tokens from position `first` up to `end`."""
    pieces, passed = [], 0
    for piece in path:
        pieces.append(piece[max(first - passed, 0) : max(end - passed, 0)])
        passed += len(piece)
    return [piece for piece in pieces if piece]


def places(path: Path) -> Tensor:
    return torch.cat([torch.arange(piece.start, piece.stop) for piece in path])
