"""Makes a batch of sequences that the first rank has, and sends each one's tokens to the rank that is to hold them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rljob_worker.core.batch import Batch
from rljob_worker.core.outline import Outline
from rljob_worker.core.share import Images, Share, carry_images
from rljob_worker.runtime.ranks import Ranks

# One sequence: `tokens`, `loss_mask`, perhaps `experts`, and under further names values for each token with a loss.
Arrays = Mapping[str, NDArray]
# Per sequence: the rank that will compute on it. It reads no tokens.
Placement = Callable[[Batch], Tensor]

_NO_SEQUENCE: Arrays = {"tokens": np.empty(0, np.int32), "loss_mask": np.empty(0, np.bool_)}
_FOR_EVERY_TOKEN = (*_NO_SEQUENCE, "experts")


def deal(
    groups: Sequence[Sequence[Arrays]],
    place: Placement | None,
    ranks: Ranks,
    whole_groups: bool = False,
    images: Images = (),
) -> Batch:
    """A collective, in which only the first rank's arguments count. With no `place`, every rank gets all of it."""
    sequences = list(chain.from_iterable(groups))
    images = images if ranks.is_first and any(images) else ()
    nothing = {name: _none_of(name, values) for name, values in (sequences or [_NO_SEQUENCE])[0].items()}
    share = _without_tokens(groups, whole_groups, images) if ranks.is_first else None
    if share is not None and place:
        share = replace(share, holders=place(share))
    share, nothing, divided, has_images = ranks.broadcast((share, nothing, place is not None, bool(images)))
    assert share is not None

    def joined(rank: int) -> Iterator[NDArray]:
        """By NumPy: in another thread, torch would start a second OpenMP pool."""
        own = [sequences[index] for index in (share.holders == rank).nonzero()[:, 0].tolist()]
        return (np.concatenate([nothing[name], *(each[name] for each in own)]) for name in nothing)

    if not divided:
        arrays = ranks.broadcast(list(joined(0)) if ranks.is_first else [])
    elif ranks.is_first:
        for rank in range(1, ranks.size):
            for values in joined(rank):
                ranks.swap({rank: [torch.from_numpy(values)]}, {})
        arrays = list(joined(0))
    else:
        own = share.holders == ranks.rank
        sizes = [int((share.lengths if n in _FOR_EVERY_TOKEN else share.loss_lengths)[own].sum()) for n in nothing]
        arrays = [np.empty((n, *like.shape[1:]), like.dtype) for n, like in zip(sizes, nothing.values(), strict=True)]
        ranks.swap({}, {0: list(map(torch.from_numpy, arrays))})
    named = dict(zip(nothing, arrays, strict=True))
    experts = torch.from_numpy(named.pop("experts")) if "experts" in named else None
    if has_images and divided:
        wanted = [share.holders == rank for rank in range(ranks.size)]
        images = carry_images(images or ((),) * len(share), torch.zeros_like(share.holders), wanted, ranks)
    elif has_images:
        images = ranks.broadcast(images)
    if not divided:  # as a released algorithm knows them
        named = {name: each.astype(np.int64) if each.dtype.kind == "i" else each for name, each in named.items()}
    per_token = {name: torch.from_numpy(each) for name, each in named.items()}
    tokens, loss_mask = per_token.pop("tokens"), per_token.pop("loss_mask")
    if divided:
        held = replace(share, tokens=tokens, loss_mask=loss_mask, per_token=per_token, ranks=ranks)
        return replace(held, experts=experts, images=images)
    return Batch(tokens, loss_mask, share.lengths, share.groups, share.whole_groups, per_token, {}, experts, images)


def _none_of(name: str, values: NDArray) -> NDArray:
    """Integers but the experts are dealt in at least 32 bits, however narrow a sequence's own are."""
    widened = values.dtype.kind == "i" and name != "experts"
    return values[:0].astype(np.promote_types(values.dtype, np.int32) if widened else values.dtype)


def _without_tokens(groups: Sequence[Sequence[Arrays]], whole_groups: bool, images: Images) -> Share:
    sequences = list(chain.from_iterable(groups))
    tokens, masks = ([each[name] for each in sequences] for name in _NO_SEQUENCE)
    if any(not len(mask) or mask[0] for mask in masks):
        raise ValueError("every sequence must start with a token that has no loss")
    facts = Batch(
        tokens=torch.empty(0),
        loss_mask=torch.empty(0),
        lengths=torch.tensor([len(each) for each in tokens], dtype=torch.long),
        groups=torch.tensor([number for number, group in enumerate(groups) for _ in group], dtype=torch.long),
        whole_groups=whole_groups,
    )
    outline = Outline.of(tokens, masks, facts.group_members(), images)
    return Share(**vars(facts), outline=outline, holders=torch.zeros_like(facts.lengths), ranks=Ranks())
