"""A batch whose tokens are divided among the ranks, and how they get to the ranks that need them."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rljob_worker.core.batch import Batch
from rljob_worker.core.outline import Outline
from rljob_worker.core.records import Image
from rljob_worker.core.runs import take_runs
from rljob_worker.runtime.ranks import Ranks

Images = tuple[tuple[Image, ...], ...]  # per sequence


@dataclass(frozen=True, kw_only=True)
class Share(Batch):
    """What is per sequence is whole on every rank. Tokens and per-token tensors are those of this rank's sequences.

    `sum_per_sequence` leads from the one to the other, and is a collective. Another rank's sequence has no `images`.
    """

    outline: Outline
    holders: Tensor  # per sequence: the rank that has its tokens
    ranks: Ranks

    @cached_property
    def loss_lengths(self) -> Tensor:
        return self.outline.loss_lengths

    @cached_property
    def sequence_of_token(self) -> Tensor:
        return torch.repeat_interleave(self._held(self.loss_lengths).int())

    def spread(self, per_sequence: Tensor) -> Tensor:
        return per_sequence.index_select(0, self.sequence_of_token)  # indexing would widen the indices first

    def sum_per_sequence(self, per_token: Tensor) -> Tensor:
        return self.ranks.sum(super().sum_per_sequence(per_token))

    def _held(self, counts: Tensor) -> Tensor:
        return counts * (self.holders == self.ranks.rank).to(counts.device)

    def _facts_of(self, chosen: Tensor) -> dict[str, Any]:
        on_host = chosen.cpu()
        return super()._facts_of(chosen) | {"outline": self.outline.select(on_host), "holders": self.holders[on_host]}


def outline_of(batch: Batch) -> Outline:
    if isinstance(batch, Share):
        return batch.outline
    lengths = batch.lengths.tolist()
    tokens, masks = ([part.numpy() for part in whole.split(lengths)] for whole in (batch.tokens, batch.loss_mask))
    return Outline.of(tokens, masks, batch.group_members(), batch.images)


def held_by_each(batch: Batch, ranks: Ranks) -> list[Tensor]:
    """For each rank, a mask of the sequences whose tokens it has."""
    if isinstance(batch, Share):
        return [batch.holders == rank for rank in range(ranks.size)]
    return [torch.ones(len(batch), dtype=torch.bool)] * ranks.size


def borrow(batch: Batch, wanted: Sequence[Tensor]) -> Batch:
    """A collective. The batch, with the tokens of the sequences in this rank's mask at hand, for `part_of`."""
    if not isinstance(batch, Share):
        return batch
    ranks, held = batch.ranks, batch.holders == batch.ranks.rank
    if int(torch.count_nonzero(batch.loss_mask)) != int(batch.loss_lengths[held].sum()):
        raise ValueError("the loss mask of a batch that is divided among ranks cannot be replaced: use weights of 0")
    along = [batch.tokens, batch.loss_mask, *([] if batch.experts is None else [batch.experts])]
    tokens, loss_mask, *experts = carry(along, batch.lengths, batch.holders, wanted, ranks)
    per_token = carry(list(batch.per_token.values()), batch.loss_lengths, batch.holders, wanted, ranks)
    return replace(
        batch,
        tokens=tokens,
        loss_mask=loss_mask,
        per_token=dict(zip(batch.per_token, per_token, strict=True)),
        experts=experts[0] if experts else None,
        images=carry_images(batch.images, batch.holders, wanted, ranks),
        holders=torch.where(wanted[ranks.rank], ranks.rank, -1),
    )


def part_of(batch: Batch, sequences: list[int]) -> Batch:
    """Sequences that are at hand, as a batch that is whole."""
    part = batch.select(sequences)
    whole = Batch(
        part.tokens.long(), part.loss_mask, part.lengths, part.groups, part.whole_groups, part.per_token,
        part.per_sequence, part.experts, part.images if any(part.images) else (),
    )  # fmt: skip
    vars(whole)["loss_lengths"] = part.loss_lengths
    return whole


def carry(
    tensors: list[Tensor], sizes: Tensor, holders: Tensor, wanted: Sequence[Tensor], ranks: Ranks
) -> list[Tensor]:
    """A collective. From a run for each sequence that this rank holds, to one for each that it wants, both in order.

    What a rank holds and wants is not sent, and if that is all, it is not copied.
    """
    held, mine = holders == ranks.rank, wanted[ranks.rank]
    outgoing = {
        rank: take_runs(tensors, sizes * held, chosen)
        for rank, mask in enumerate(wanted)
        if rank != ranks.rank and len(chosen := (held & mask).nonzero()[:, 0])
    }
    incoming = {
        rank: [tensor.new_empty(int(sizes[mine & (holders == rank)].sum()), *tensor.shape[1:]) for tensor in tensors]
        for rank in holders[mine & ~held].unique().tolist()
    }
    ranks.swap(outgoing, incoming)
    if torch.equal(held, mine):
        return tensors
    del outgoing
    # This rank's own runs come first, then each sender's.
    order = torch.cat([held.nonzero()[:, 0], *((mine & (holders == rank)).nonzero()[:, 0] for rank in incoming)])
    places = torch.zeros(len(sizes), dtype=torch.long).index_copy(0, order, torch.arange(len(order)))
    return [
        take_runs([torch.cat(pieces)], sizes[order], places[mine])[0]
        for pieces in zip(tensors, *incoming.values(), strict=True)
    ]


def carry_images(images: Images, holders: Tensor, wanted: Sequence[Tensor], ranks: Ranks) -> Images:
    """A collective, like `carry`. An image that several sequences have is sent once."""
    if not images:
        return ()
    held, mine = holders == ranks.rank, wanted[ranks.rank]
    found = {index: images[index] for index in (held & mine).nonzero()[:, 0].tolist()}
    for rank, mask in enumerate(wanted):  # one receiver at a time, so that the first rank holds one copy more at most
        if rank == ranks.rank:
            for received in _swap_values({}, holders[mine & ~held].unique().tolist(), ranks):
                found |= received
        elif chosen := (held & mask).nonzero()[:, 0].tolist():
            _swap_values({rank: {index: images[index] for index in chosen}}, (), ranks)
    return tuple(found.get(index, ()) for index in range(len(images)))


def _swap_values(outgoing: Mapping[int, Any], senders: Iterable[int], ranks: Ranks) -> list[Any]:
    sent = {r: torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8) for r, value in outgoing.items()}
    sizes = {rank: [torch.tensor([0])] for rank in senders}
    ranks.swap({rank: [torch.tensor([len(content)])] for rank, content in sent.items()}, sizes)
    received = {rank: [torch.empty(int(size), dtype=torch.uint8)] for rank, (size,) in sizes.items()}
    ranks.swap({rank: [content] for rank, content in sent.items()}, received)
    return [pickle.loads(content.numpy().data) for (content,) in received.values()]
