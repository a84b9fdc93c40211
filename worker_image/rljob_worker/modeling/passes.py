"""Cuts attention over a tree of sequences into a few passes, each of which is one call of a kernel.

In the first, every sequence's own tokens attend causally to themselves. In each later one, all the sequences that
share a prefix attend to its one copy, with no mask. Prefixes that lie within each other go in different passes.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rljob_worker.modeling.paths import Path, Run, paths_of, places, section
from rljob_worker.runtime.devices import upload

# A shorter prefix does not repay a pass over all its readers. It is laid before their own keys while the kernel runs.
SHORTEST_SHARED = 64


@dataclass(frozen=True)
class Parts:
    """Runs of queries, each with a run of keys. Where `causal`, a run's last query goes with its last key."""

    queries: list[int]
    keys: list[int]
    causal: bool
    window: int | None
    device: torch.device
    prepared: dict[Any, Any] = field(default_factory=dict, repr=False)  # what a kernel keeps for the next layer

    @cached_property
    def bounds(self) -> Tensor:
        """Where each run starts, and the last ends: one row for the queries and one for the keys."""
        rows = [[0, *accumulate(lengths)] for lengths in (self.queries, self.keys)]
        return upload(torch.tensor(rows, dtype=torch.int32), self.device)


class Pass(NamedTuple):
    queries: slice | Tensor  # their places in the pack
    keys: slice | Tensor
    parts: Parts


def passes_of(runs: tuple[Run, ...], window: int | None, device: torch.device) -> list[Pass]:
    """The first pass has every query, in order."""

    def make(parts: list[tuple[range, Path]], causal: bool, window: int | None = None) -> Pass:
        queries, keys = [own for own, _ in parts], [piece for _, seen in parts for piece in seen]
        lengths = [len(own) for own in queries], [sum(map(len, seen)) for _, seen in parts]
        return Pass(_selection(queries, device), _selection(keys, device), Parts(*lengths, causal, window, device))

    paths = [(run, path) for run, path in zip(runs, paths_of(runs), strict=True) if run.own]
    if window and window < max(run.shared + run.own for run in runs):
        # A window is the same only for keys in a row, so each sequence gets what its first token can see of a prefix.
        seen = [(path[-1], section(path, run.shared - window + 1, run.shared + run.own)) for run, path in paths]
        return [make(seen, True, window)]

    forks = sorted({piece.stop for _, path in paths for piece in path[:-1]})
    own_parts: list[tuple[range, Path]] = []
    readers: dict[int, dict[range, range]] = defaultdict(dict)  # by depth, and then by prefix
    for _, (*shared, own) in paths:
        nodes = [node for piece in shared for node in _cut(piece, forks)]
        own_parts.append((own, [*(node for node in nodes if len(node) < SHORTEST_SHARED), own]))
        for depth, node in enumerate(node for node in nodes if len(node) >= SHORTEST_SHARED):
            readers[depth][node] = range(readers[depth].get(node, own).start, own.stop)
    later = ([(queries, [node]) for node, queries in level.items()] for level in readers.values())
    return [make(own_parts, True), *(make(parts, False) for parts in later)]


def passes_ahead(blocks: tuple[range, ...], device: torch.device) -> list[Pass]:
    """Adds what a token sees of the later ones in its block: read backwards, that is causal too."""
    if not (blocks := tuple(block for block in blocks if len(block) > 1)):
        return []
    backwards = places([block[:-1] for block in blocks]).flip(0)
    lengths = [len(block) - 1 for block in reversed(blocks)]
    return [Pass(upload(backwards, device), upload(backwards + 1, device), Parts(lengths, lengths, True, None, device))]


def _cut(piece: range, forks: list[int]) -> Iterator[range]:
    inside = forks[bisect_right(forks, piece.start) : bisect_left(forks, piece.stop)]
    return (range(*ends) for ends in pairwise([piece.start, *inside, piece.stop]))


def _selection(pieces: Path, device: torch.device) -> slice | Tensor:
    """A slice where it can be, which copies nothing."""
    if all(first.stop == second.start for first, second in pairwise(pieces)):
        return slice(pieces[0].start, pieces[-1].stop)
    return upload(places(pieces), device)
