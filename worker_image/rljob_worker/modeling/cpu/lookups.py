"""A decoding step's attention as two sparse products, which read each row's keys where they lie, and no others."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from rljob_worker.modeling.extents import Extents


class _Pattern(NamedTuple):
    """A row for each query head of each sequence, and a column for each key head of each slot."""

    sparse: Tensor
    places: Tensor  # of its entries in `padded`
    padded: Tensor  # [rows, the most keys of any], -inf where there is no entry


def over_extents(
    query: Tensor, keys: Tensor, values: Tensor, extents: Extents, scale: float, sinks: Tensor | None
) -> Tensor:
    if over_extents not in extents.prepared:
        extents.prepared[over_extents] = _pattern(extents, query.shape[1], *keys.shape[:2])
    sparse, places, padded = extents.prepared[over_extents]
    scores = torch.sparse.sampled_addmm(sparse, query.flatten(0, 1), keys.flatten(0, 1).T, beta=0, alpha=scale)
    weights = padded.put_(places, scores.values()).softmax(-1).take(places)
    columns, bounds = sparse.col_indices(), sparse.crow_indices()
    mixed = embedding_bag(
        columns, values.flatten(0, 1), bounds, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
    if sinks is not None:
        mixed *= (padded.logsumexp(-1) - sinks.repeat(len(query))).sigmoid()[:, None]
    return mixed.view(query.shape)


def _pattern(extents: Extents, heads: int, key_heads: int, slots_in_cache: int) -> _Pattern:
    slots, read = extents.slots()
    counts = read.sum(1)
    slots = slots.masked_fill(~read, slots_in_cache).sort().values[:, : int(counts.max())]
    columns = slots[:, None] + (torch.arange(heads) // (heads // key_heads) * slots_in_cache)[:, None]
    places = (slots < slots_in_cache)[:, None].expand_as(columns).flatten().nonzero()[:, 0]
    bounds = torch.nn.functional.pad(counts.repeat_interleave(heads).cumsum(0), (1, 0))
    shape = len(slots) * heads, key_heads * slots_in_cache
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        sparse = torch.sparse_csr_tensor(bounds, columns.take(places), torch.zeros(len(places)), shape)
    return _Pattern(sparse, places, torch.full((shape[0], slots.shape[1]), -torch.inf))
