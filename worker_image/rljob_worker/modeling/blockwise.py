"""A pass of attention on any device: a block of queries at a time, each with only the keys that it can see.

Tensors are [tokens, heads, width]. `log_totals`, the logarithms of the softmax's denominators, are [tokens, heads].
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rljob_worker.modeling.leaves import Function
from rljob_worker.modeling.passes import Parts

FEWEST_QUERIES = 64  # in a causal block; with fewer, products slow down
_MOST_BLOCKS = 8  # of a causal run, unless they would be too large; more would skip little more


class _Block(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor | None  # what to add to the scores


@dataclass(frozen=True)
class Blockwise:
    """The two functions compute one block, in float32 and as [1, heads, tokens, width]."""

    block_forward: Function
    block_backward: Function
    most_queries: int

    def forward(self, query: Tensor, key: Tensor, value: Tensor, parts: Parts, scale: float) -> tuple[Tensor, Tensor]:
        queries, keys, values = map(_by_head, (query, key, value))
        results = [
            self.block_forward(queries[:, :, own], keys[:, :, seen], values[:, :, seen], mask, scale)
            for own, seen, mask in self._blocks(parts)
        ]
        output, log_totals = (_by_token(blocks) for blocks in zip(*results, strict=True))
        return output.to(query.dtype), log_totals

    def backward(
        self,
        d_output: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        log_totals: Tensor,
        parts: Parts,
        scale: float,
    ) -> tuple[Tensor, ...]:
        by_query = [_by_head(tensor) for tensor in (d_output, query, output, log_totals)]
        keys, values = _by_head(key), _by_head(value)
        d_queries, d_keys, d_values = [], torch.zeros_like(keys), torch.zeros_like(values)
        for own, seen, mask in self._blocks(parts):
            d_query, d_key, d_value = self.block_backward(
                *(tensor[:, :, own] for tensor in by_query), keys[:, :, seen], values[:, :, seen], mask, scale
            )
            d_queries.append(d_query)
            d_keys[:, :, seen].add_(d_key)
            d_values[:, :, seen].add_(d_value)
        gradients = _by_token(d_queries), d_keys[0].transpose(0, 1), d_values[0].transpose(0, 1)
        return tuple(gradient.to(query.dtype) for gradient in gradients)

    def _blocks(self, parts: Parts) -> list[_Block]:
        if self not in parts.prepared:
            parts.prepared[self] = list(_cut(parts, self.most_queries))
        blocks: list[_Block] = parts.prepared[self]
        return blocks


def _cut(parts: Parts, size: int) -> Iterator[_Block]:
    if parts.causal:
        size = min(size, max(FEWEST_QUERIES, max(parts.queries) // _MOST_BLOCKS))
        mask = _causal_mask(size, max(size, *parts.keys), parts.window, parts.device)
    ends = accumulate(parts.queries), accumulate(parts.keys)
    for queries, keys, query_end, key_end in zip(parts.queries, parts.keys, *ends, strict=True):
        count = -(-queries // size)
        for block in range(count):
            start, end = (query_end - queries + queries * edge // count for edge in (block, block + 1))
            if parts.causal:
                last = key_end - (query_end - end)
                first = max(key_end - keys, last - (end - start) - parts.window + 1 if parts.window else 0)
                yield _Block(slice(start, end), slice(first, last), mask[start - end :, first - last :])
            else:
                yield _Block(slice(start, end), slice(key_end - keys, key_end), None)


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    allowed = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    allowed = allowed if window is None else allowed.triu(keys - queries - window + 1)
    return torch.zeros(queries, keys, device=device).masked_fill_(~allowed, -torch.inf)


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.float().transpose(0, 1)[None]


def _by_token(blocks: Iterable[Tensor]) -> Tensor:
    return torch.cat([block[0].transpose(0, 1) for block in blocks])


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """[key heads, query heads of each, queries, keys]."""
    scores = _grouped(query * scale, key) @ key[0, :, None].mT
    return scores if mask is None else scores.add_(mask)


def _grouped(by_query_head: Tensor, key: Tensor) -> Tensor:
    return by_query_head[0].unflatten(0, (key.shape[1], -1))


def _forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    scores = _scores(query, key, mask, scale)
    return (scores.softmax(-1) @ value[0, :, None]).flatten(0, 1)[None], scores.logsumexp(-1).flatten(0, 1)[None]


def _backward(
    d_output: Tensor,
    query: Tensor,
    output: Tensor,
    log_totals: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = _scores(query, key, mask, scale).sub_(_grouped(log_totals, key)[..., None]).exp_()
    d_output, query, output = (_grouped(tensor, key) for tensor in (d_output, query, output))
    d_scores = (d_output @ value[0, :, None].mT).sub_((d_output * output).sum(-1, keepdim=True)).mul_(weights * scale)
    d_query = (d_scores @ key[0, :, None]).flatten(0, 1)
    return d_query[None], (d_scores.mT @ query).sum(1)[None], (weights.mT @ d_output).sum(1)[None]


PLAIN = Blockwise(_forward, _backward, most_queries=256)
