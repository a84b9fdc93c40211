"""Blocks of attention through torch's CPU kernel. Given a whole sequence, it would compute the hidden half too."""

from typing import Any

import torch
from torch import Tensor

from rljob_worker.modeling.blockwise import Blockwise


def _forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)


def _backward(
    d_output: Tensor,
    query: Tensor,
    output: Tensor,
    log_totals: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        d_output, query, key, value, output, log_totals, 0.0, False, attn_mask=mask, scale=scale
    )


KERNEL = Blockwise(_forward, _backward, most_queries=1024)
