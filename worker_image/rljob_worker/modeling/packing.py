"""Lays a micro-batch out as a model's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rljob_worker.core.batch import Batch
from rljob_worker.modeling.attention import Segments
from rljob_worker.modeling.outputs import Head
from rljob_worker.modeling.routing import Routing
from rljob_worker.modeling.row import Input, lay_out
from rljob_worker.modeling.vision import Sight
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
    experts: Tensor | None = None  # for each of `tokens`, those that the generator chose
    pixels: dict[str, Tensor] = field(default_factory=dict)
    idle_tower: bool = False  # the model has one that other packs use
    routing: Routing | None = None  # of the pass that this copy is for

    @property
    def pairs(self) -> int:
        """Of a query and a key at or before it in its sequence."""
        if self.segments is None:
            return int(self.positions.sum()) + self.positions.numel()
        return sum(run.own * run.shared + run.own * (run.own + 1) // 2 for run in self.segments.runs)

    def to(self, device: torch.device) -> Self:
        """A copy for one pass. The masks that attention caches go with it, so that they do not add up over a batch."""
        tensors: dict[str, Any] = {
            name: upload(value, device) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        segments = self.segments and Segments(self.segments.runs, self.segments.blocks)
        pixels = {name: upload(value, device) for name, value in self.pixels.items()}
        return replace(self, segments=segments, pixels=pixels, **tensors)


@dataclass(frozen=True)
class Packer:
    """How one model wants its micro-batches."""

    packs: bool
    switch: int | None = None
    sight: Sight | None = None

    def lay_out(self, batch: Batch, head: Head) -> Pack:
        return pack(batch, head, self.switch, self.sight) if self.packs else pad(batch, head, self.switch)


class _Needed(NamedTuple):
    """The tokens that the model must see, and the positions that the head reads."""

    tokens: Tensor
    reads: Tensor
    sequence: int


def _needed(batch: Batch, head: Head, switch: int | None, sight: Sight | None = None) -> Iterator[_Needed]:
    """What is read before a `switch` of positions is a sequence of its own."""
    lengths = batch.lengths.tolist()
    masks = batch.loss_mask.split(lengths)
    for index, (tokens, mask) in enumerate(zip(batch.tokens.split(lengths), masks, strict=True)):
        reads = torch.tensor([len(tokens) - 1]) if head == "score" else mask.nonzero()[:, 0] - 1
        least = sight.span(tokens).stop if sight and batch.images and batch.images[index] else 1
        sides = [reads[reads < switch], reads[reads >= switch]] if switch else [reads]
        for side in [side for side in sides if len(side)] or [reads]:
            yield _Needed(tokens[: max(least, int(side[-1]) + 1 if len(side) else 0)], side, index)


def pack(batch: Batch, head: Head, switch: int | None = None, sight: Sight | None = None) -> Pack:
    """One row without padding."""
    needed = list(_needed(batch, head, switch, sight))
    inputs = [Input(each.tokens, batch.images[each.sequence] if batch.images else ()) for each in needed]
    row = lay_out(inputs, sight, switch)
    experts = None
    if batch.experts is not None:
        by_sequence = batch.experts.flatten(1).split(batch.lengths.tolist())
        experts = batch.experts.new_empty(row.tokens.numel(), by_sequence[0].shape[1])
        for path, each in zip(row.paths, needed, strict=True):
            experts[path] = by_sequence[each.sequence][: len(path)]
    return Pack(
        tokens=row.tokens,
        positions=row.positions,
        segments=row.segments,
        padding_mask=None,
        reads=torch.cat([path[each.reads] for path, each in zip(row.paths, needed, strict=True)]),
        targets=batch.tokens[batch.loss_mask],
        experts=experts,
        pixels=row.pixels,
        idle_tower=sight is not None and not row.pixels,
    )


def pad(batch: Batch, head: Head, switch: int | None = None) -> Pack:
    """One sequence a row, padded on the right."""
    inputs = [(each.tokens, each.reads) for each in _needed(batch, head, switch)]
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
