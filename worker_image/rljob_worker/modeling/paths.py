"""Which tokens of a pack make up each sequence."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """A sequence in a pack. Only its `own` last tokens stand there: the `shared` first are those of the one before."""

    own: int
    shared: int = 0


def paths_of(runs: Iterable[Run]) -> list[Tensor]:
    """For each sequence, the places of all its tokens in the pack."""
    paths, path, end = [], torch.arange(0), 0
    for run in runs:
        path = torch.cat([path[: run.shared], torch.arange(end, end := end + run.own)])
        paths.append(path)
    return paths


class Unshared(NamedTuple):
    """Attention kernels want each sequence's queries beside all of its keys, so shared keys are repeated."""

    key_sources: Tensor
    queries: list[int]  # how many each sequence has; they go with its last keys
    keys: list[int]

    @classmethod
    def of(cls, runs: tuple[Run, ...], device: torch.device) -> "Unshared":
        paths = [path for path, run in zip(paths_of(runs), runs, strict=True) if run.own]
        return cls(torch.cat(paths).to(device), [run.own for run in runs if run.own], [len(path) for path in paths])

    def repeated(self, keys: Tensor) -> Tensor:
        """Takes and gives [1, heads, tokens, width]."""
        return keys[0].transpose(0, 1).index_select(0, self.key_sources).transpose(0, 1)[None]

    def summed(self, d_repeated: Tensor) -> Tensor:
        """The gradient of what was `repeated`."""
        rows = d_repeated[0].transpose(0, 1)
        total = rows.new_zeros(sum(self.queries), *rows.shape[1:]).index_add_(0, self.key_sources, rows)
        return total.transpose(0, 1)[None]

    def bounds(self) -> tuple[list[int], list[int]]:
        return [0, *accumulate(self.queries)], [0, *accumulate(self.keys)]


def causal_mask(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """What to add to the scores of queries that go with the last of the keys."""
    allowed = torch.ones(queries, keys, dtype=torch.bool, device=like.device).tril(keys - queries)
    allowed = allowed if window is None else allowed.triu(keys - queries - window + 1)
    return like.new_zeros(queries, keys).masked_fill_(~allowed, -torch.inf)
