"""On a CPU, a pack's attention runs a block of queries at a time, each with only the keys that it can see.

torch's kernel computes the hidden half of a short sequence's scores too.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rljob_worker.modeling.paths import Unshared, causal_mask

FEWEST_QUERIES = 64  # in a block; with fewer the kernel slows down
_MOST_BLOCKS = 8  # of a sequence; more would save little

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _Block(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor


class Blockwise:
    def __init__(self, layout: Unshared, window: int | None, like: Tensor) -> None:
        self.layout = layout
        self.blocks: list[_Block] = []
        size = max(FEWEST_QUERIES, max(layout.queries) // _MOST_BLOCKS)
        mask = causal_mask(size, max(size, *layout.keys), window, like)
        query_bounds, key_bounds = layout.bounds()
        for index, queries in enumerate(layout.queries):
            parts = -(-queries // size)
            for part in range(parts):
                start, end = (query_bounds[index] + queries * edge // parts for edge in (part, part + 1))
                last_key = key_bounds[index + 1] - (query_bounds[index + 1] - end)
                first_key = max(key_bounds[index], last_key - (end - start) - window + 1 if window else 0)
                corner = mask[start - end :, first_key - last_key :]
                self.blocks.append(_Block(slice(start, end), slice(first_key, last_key), corner))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        output: Tensor = _Attention.apply(query.to(value.dtype), key.to(value.dtype), value, self, scale)
        return output


class _Attention(torch.autograd.Function):
    """Repeated keys are made again in the backward pass, and not kept."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: Blockwise, scale: float) -> Tensor:
        keys, values = plan.layout.repeated(key), plan.layout.repeated(value)
        results = [
            _forward(query[:, :, own], keys[:, :, seen], values[:, :, seen], attn_mask=mask, scale=scale)
            for own, seen, mask in plan.blocks
        ]
        output, log_totals = (_by_token(parts) for parts in zip(*results, strict=True))
        ctx.save_for_backward(query, key, value, output, log_totals)
        ctx.plan, ctx.scale = plan, scale
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        query, key, value, output, log_totals = ctx.saved_tensors
        layout = ctx.plan.layout
        keys, values = layout.repeated(key), layout.repeated(value)
        d_output, output, log_totals = (tensor.transpose(1, 2) for tensor in (d_output, output, log_totals))
        d_queries = []
        d_keys, d_values = (torch.zeros_like(tensor, dtype=log_totals.dtype) for tensor in (keys, values))
        for own, seen, mask in ctx.plan.blocks:
            inputs = d_output[:, :, own], query[:, :, own], keys[:, :, seen], values[:, :, seen]
            d_query, d_key, d_value = _backward(
                *inputs, output[:, :, own], log_totals[:, :, own], 0.0, False, attn_mask=mask, scale=ctx.scale
            )
            d_queries.append(d_query)
            d_keys[:, :, seen].add_(d_key)
            d_values[:, :, seen].add_(d_value)
        return _by_token(d_queries).transpose(1, 2), layout.summed(d_keys), layout.summed(d_values), None, None


def _by_token(parts: Iterable[Tensor]) -> Tensor:
    """Joins [1, heads, tokens, ...] into [1, tokens, heads, ...]."""
    return torch.cat([part.transpose(1, 2) for part in parts], 1)
