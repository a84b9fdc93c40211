"""Attention through torch's variable-length flash kernel.

It is called directly, since torch 2.11's `varlen_attn` takes no grouped heads and drops the log-totals' gradient.
"""

from typing import Any

import torch
from torch import Tensor

from rljob_worker.modeling.cuda.fusing import fused
from rljob_worker.modeling.extents import Extents
from rljob_worker.modeling.leaves import Leaf
from rljob_worker.modeling.passes import Parts


def forward(query: Tensor, key: Tensor, value: Tensor, parts: Parts, scale: float) -> tuple[Tensor, Tensor]:
    output, log_totals, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *_layout(parts), False, scale=scale, **_window(parts)
    )
    return output, log_totals.T.contiguous()


def backward(
    d_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_totals: Tensor,
    parts: Parts,
    scale: float,
) -> Any:
    no_dropout = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
    tensors = d_output.contiguous(), query, key, value, output, log_totals.T.contiguous()
    return torch.ops.aten._flash_attention_backward(
        *tensors, *_layout(parts), *no_dropout, scale=scale, **_window(parts)
    )


def _layout(parts: Parts) -> tuple[Any, ...]:
    # Told that no run has two queries, the kernel would rearrange the heads, and the log-totals with them.
    return *parts.bounds, max(2, *parts.queries), max(parts.keys), 0.0, parts.causal


def _window(parts: Parts) -> dict[str, int]:
    return {"window_size_left": parts.window - 1, "window_size_right": 0} if parts.window else {}


def over_extents(
    query: Tensor, keys: Tensor, values: Tensor, extents: Extents, scale: float, sinks: Tensor | None
) -> Tensor:
    """Each extent is a run of its own, so a long sequence is read by many of the GPU's cores at once.

    The query heads that share a key head pose as several queries of it, so that its keys are read once.
    """
    (rows, pages), key_heads, width = extents.counts.shape, len(keys), query.shape[-1]
    group = query.shape[1] // key_heads
    if over_extents not in extents.prepared:
        query_bounds = torch.arange(rows * pages + 1, dtype=torch.int32, device=query.device) * group
        # With the counts given, the kernel reads only where each run starts. The runs need not be in order.
        starts = torch.nn.functional.pad(extents.starts.flatten(), (0, 1)).int()
        extents.prepared[over_extents] = query_bounds, starts, extents.counts.flatten().int()
    query_bounds, starts, counts = extents.prepared[over_extents]
    queries = query.view(rows, 1, key_heads, group, width).transpose(2, 3).expand(-1, pages, -1, -1, -1)
    tensors = queries.reshape(-1, key_heads, width), keys.transpose(0, 1), values.transpose(0, 1)
    outputs, log_totals, *_ = torch.ops.aten._flash_attention_forward(
        *tensors, query_bounds, starts, group, extents.longest, 0.0, False, False, scale=scale, seqused_k=counts
    )
    by_page = rows, pages, group, key_heads
    log_totals = log_totals.T.contiguous().view(by_page)
    mixed: Tensor = _mix(outputs.view(*by_page, width), log_totals, extents.counts)
    if sinks is not None:
        log_total = log_totals.masked_fill(extents.counts[:, :, None, None] == 0, -torch.inf).logsumexp(1)
        mixed *= (log_total.mT.flatten(1) - sinks).sigmoid()[..., None]
    return mixed


def _plain_mix(outputs: Tensor, log_totals: Tensor, counts: Tensor) -> Tensor:
    read = counts[:, :, None, None] > 0
    shares = torch.where(read, log_totals, -torch.inf).softmax(1)
    mixed = torch.where(read[..., None], outputs * shares[..., None], 0).sum(1)
    return mixed.transpose(1, 2).flatten(1, 2).to(outputs.dtype)


_mix = Leaf(
    "adding up the cache's pages",
    _plain_mix,
    lambda like: [(like(16, 5, 3, 2, 64), like(16, 5, 3, 2).float(), (like(16, 5) > -1).long())],
    cuda=fused(_plain_mix, varying=2),
)
