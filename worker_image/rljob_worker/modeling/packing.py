"""Lays a micro-batch out as a model's inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rljob_worker.core.batch import Batch
from rljob_worker.core.outline import common_prefix
from rljob_worker.modeling.attention import Segments
from rljob_worker.modeling.outputs import Head
from rljob_worker.modeling.paths import Run, paths_of, places
from rljob_worker.runtime.devices import upload


@dataclass(frozen=True)
class Pack:
    """One row with `segments`, or, for an architecture that cannot be packed, padded rows with `padding_mask`."""

    tokens: Tensor
    positions: Tensor
    segments: Segments | None
    padding_mask: Tensor | None
    reads: Tensor  # which of the flattened hidden states the head reads, in the batch's order
    targets: Tensor  # the tokens with a loss

    @property
    def pairs(self) -> int:
        """Of a query and a key at or before it in its sequence."""
        return int(self.positions.sum()) + self.positions.numel()

    def to(self, device: torch.device) -> Self:
        """A copy for one pass. The masks that attention caches go with it, so that they do not add up over a batch."""
        tensors = {name: upload(value, device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, segments=self.segments and Segments(self.segments.runs), **tensors)


@dataclass(frozen=True)
class Packer:
    """How one model wants its micro-batches."""

    lay_out: Callable[[Batch, Head], Pack]
    packs: bool


def model_inputs(batch: Batch, head: Head) -> list[tuple[Tensor, Tensor]]:
    """For each sequence, the tokens that the model must see and the positions that the head reads."""
    lengths = batch.lengths.tolist()
    inputs = []
    for tokens, mask in zip(batch.tokens.split(lengths), batch.loss_mask.split(lengths), strict=True):
        reads = torch.tensor([len(tokens) - 1]) if head == "score" else mask.nonzero()[:, 0] - 1
        inputs.append((tokens[: int(reads[-1]) + 1 if len(reads) else 1], reads))
    return inputs


def lay_out(sequences: list[Tensor]) -> tuple[Tensor, Tensor, Segments, list[Tensor]]:
    """One row in which a prefix that sequences share stands once: tokens, positions, segments and each one's path.

    In alphabetical order, no earlier sequence has more in common with one than its neighbour has.
    """
    arrays = [sequence.numpy() for sequence in sequences]
    order = sorted(range(len(sequences)), key=lambda index: arrays[index].astype(">u4").tobytes())
    ordered = [sequences[index] for index in order]
    shared = [0, *(common_prefix([arrays[one], arrays[other]]) for one, other in pairwise(order))]
    runs = tuple(Run(len(tokens) - count, count) for tokens, count in zip(ordered, shared, strict=True))
    tokens = torch.cat([tokens[count:] for tokens, count in zip(ordered, shared, strict=True)])
    positions = torch.cat([run.shared + torch.arange(run.own) for run in runs])
    paths = dict(zip(order, map(places, paths_of(runs)), strict=True))
    return tokens[None], positions[None], Segments(runs), [paths[index] for index in range(len(sequences))]


def pack(batch: Batch, head: Head) -> Pack:
    """One row without padding."""
    inputs = model_inputs(batch, head)
    tokens, positions, segments, paths = lay_out([tokens for tokens, _ in inputs])
    return Pack(
        tokens=tokens,
        positions=positions,
        segments=segments,
        padding_mask=None,
        reads=torch.cat([path[reads] for path, (_, reads) in zip(paths, inputs, strict=True)]),
        targets=batch.tokens[batch.loss_mask],
    )


def pad(batch: Batch, head: Head, switch: int | None = None) -> Pack:
    """One sequence a row, padded on the right. What is read before a `switch` of positions gets a row of its own."""
    inputs = [row for sequence in model_inputs(batch, head) for row in _on_each_side(*sequence, switch)]
    tokens = pad_sequence([tokens for tokens, _ in inputs], batch_first=True)
    positions = torch.arange(tokens.shape[1])
    present = positions < torch.tensor([[len(tokens)] for tokens, _ in inputs])
    return Pack(
        tokens=tokens,
        positions=positions * present,
        segments=None,
        padding_mask=present,
        reads=torch.cat([reads + row * tokens.shape[1] for row, (_, reads) in enumerate(inputs)]),
        targets=batch.tokens[batch.loss_mask],
    )


def _on_each_side(tokens: Tensor, reads: Tensor, switch: int | None) -> list[tuple[Tensor, Tensor]]:
    if switch is None or len(tokens) <= switch or reads[0] >= switch:
        return [(tokens, reads)]
    return [(tokens[:switch], reads[reads < switch]), (tokens, reads[reads >= switch])]
