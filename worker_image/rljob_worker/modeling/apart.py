"""A pack's sequences as rows of their own, for layers that carry a state along a row."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rljob_worker.modeling.paths import Run, paths_of, places
from rljob_worker.runtime.devices import upload


@dataclass(frozen=True)
class Apart:
    """Sequences of like length form a block. It is padded on the right, which no earlier token can see."""

    blocks: list[Tensor]  # [rows, longest] places in the pack
    sources: Tensor  # for each place in the pack, where it stands in the flattened blocks

    @classmethod
    def of(cls, runs: tuple[Run, ...], device: torch.device) -> Self:
        sequences = [(places(path), run) for run, path in zip(runs, paths_of(runs), strict=True) if run.own]
        sequences.sort(key=lambda sequence: len(sequence[0]))
        blocks, sources, start = [], torch.empty(sum(run.own for run in runs), dtype=torch.long), 0
        for _, members in groupby(sequences, key=lambda sequence: (len(sequence[0]) ** 2).bit_length()):
            paths, own = zip(*members, strict=True)
            blocks.append(pad_sequence(list(paths), batch_first=True))
            for path, run in zip(paths, own, strict=True):
                sources[path[run.shared :]] = start + torch.arange(run.shared, len(path))
                start += blocks[-1].shape[1]
        return cls([upload(block, device) for block in blocks], upload(sources, device))

    def through(self, layer: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        inputs = (hidden.index_select(0, block.flatten()).unflatten(0, block.shape) for block in self.blocks)
        return torch.cat([layer(rows).flatten(0, 1) for rows in inputs]).index_select(0, self.sources)
