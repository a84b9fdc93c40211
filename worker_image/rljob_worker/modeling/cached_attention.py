"""A decoding step's attention: [rows, heads, width] queries over [key heads, slots, width] keys and values."""

from typing import Any

import torch
from torch import Tensor

from rljob_worker.modeling.cpu import lookups
from rljob_worker.modeling.cuda import flash
from rljob_worker.modeling.extents import Extents
from rljob_worker.modeling.leaves import Examples, Leaf


def _plain(query: Tensor, keys: Tensor, values: Tensor, extents: Extents, scale: float, sinks: Tensor | None) -> Tensor:
    slots, read = extents.slots()
    queries = query.float().unflatten(1, (len(keys), -1)).transpose(0, 1)
    scores = (queries @ keys[:, slots].float().mT * scale).masked_fill(~read[:, None], -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights *= (scores.logsumexp(-1) - sinks.view(len(keys), 1, -1)).sigmoid()[..., None]
    return (weights @ values[:, slots].float()).transpose(0, 1).flatten(1, 2).to(query.dtype)


def _examples(like: Examples) -> list[tuple[Any, ...]]:
    """Pages out of order, shared, partly read and not read at all."""
    starts, counts = [[192, 0, 64], [192, 128, 0], [261, 0, 0]], [[40, 64, 1], [40, 7, 0], [0, 3, 0]]
    tables = [torch.tensor(table, device=like.device) for table in (starts, counts)]
    return [
        (like(3, heads, 64), like(2, 320, 64), like(2, 320, 64), Extents(tables[0], tables[1], 64), 0.2, sinks)
        for heads, sinks in ((6, None), (2, None), (6, like(6) + 3))
    ]


attend_to_cache = Leaf("attention over the cache", _plain, _examples, flash.over_extents, lookups.over_extents)
