"""Lays a micro-batch out as a model's inputs."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rljob_worker.batch import Batch
from rljob_worker.modeling.attention import Segments, Tree
from rljob_worker.modeling.outputs import Head


@dataclass(frozen=True)
class Pack:
    """One row with `segments`, or, for an architecture that cannot be packed, padded rows with `padding_mask`."""

    tokens: Tensor
    positions: Tensor
    segments: Segments | None
    padding_mask: Tensor | None
    reads: Tensor  # which of the flattened hidden states the head reads, in the batch's order
    targets: Tensor  # the tokens with a loss

    def to(self, device: torch.device) -> Self:
        """A copy for one pass. The masks that attention caches go with it, so that they do not add up over a batch."""
        tensors = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, segments=self.segments and Segments(self.segments.trees), **tensors)


def model_inputs(batch: Batch, head: Head) -> list[tuple[Tensor, Tensor]]:
    """For each sequence, the tokens that the model must see and the positions that the head reads."""
    lengths = batch.lengths.tolist()
    inputs = []
    for tokens, mask in zip(batch.tokens.split(lengths), batch.loss_mask.split(lengths), strict=True):
        reads = torch.tensor([len(tokens) - 1]) if head == "score" else mask.nonzero()[:, 0] - 1
        inputs.append((tokens[: int(reads[-1]) + 1 if len(reads) else 1], reads))
    return inputs


def common_prefix(sequences: list[Tensor]) -> int:
    shortest = min(map(len, sequences))
    same = torch.stack([sequence[:shortest] == sequences[0][:shortest] for sequence in sequences]).all(0)
    return int(same.cumprod(0).sum())


def pack(batch: Batch, head: Head) -> Pack:
    """One row without padding, in which what a group's sequences have in common stands once."""
    inputs = model_inputs(batch, head)
    pieces: list[Tensor] = []
    positions: list[Tensor] = []
    trees: list[Tree] = []
    reads: dict[int, Tensor] = {}
    end = 0
    for members, shared in _sharing(batch, [tokens for tokens, _ in inputs]):
        pieces.append(inputs[members[0]][0][:shared])
        positions.append(torch.arange(shared))
        trunk_start, end = end, end + shared
        for member in members:
            tokens, read = inputs[member]
            pieces.append(tokens[shared:])
            positions.append(torch.arange(shared, len(tokens)))
            reads[member] = torch.where(read < shared, trunk_start + read, end + read - shared)
            end += len(tokens) - shared
        trees.append(Tree(shared, tuple(len(inputs[member][0]) - shared for member in members)))
    return Pack(
        tokens=torch.cat(pieces)[None],
        positions=torch.cat(positions)[None],
        segments=Segments(tuple(trees)),
        padding_mask=None,
        reads=torch.cat([reads[index] for index in range(len(batch))]),
        targets=batch.tokens[batch.loss_mask],
    )


def pad(batch: Batch, head: Head) -> Pack:
    """One sequence a row, padded on the right."""
    inputs = model_inputs(batch, head)
    tokens = pad_sequence([tokens for tokens, _ in inputs], batch_first=True)
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    return Pack(
        tokens=tokens,
        positions=positions,
        segments=None,
        padding_mask=positions < torch.tensor([[len(tokens)] for tokens, _ in inputs]),
        reads=torch.cat([reads + row * tokens.shape[1] for row, (_, reads) in enumerate(inputs)]),
        targets=batch.tokens[batch.loss_mask],
    )


def _sharing(batch: Batch, sequences: list[Tensor]) -> list[tuple[list[int], int]]:
    """Sets of sequences, each with the length of a non-empty prefix that they share."""
    sets: list[tuple[list[int], int]] = []
    for members in batch.group_members():
        shared = common_prefix([sequences[member] for member in members])
        sets += [(members, shared)] if shared else [([member], len(sequences[member])) for member in members]
    return sets
