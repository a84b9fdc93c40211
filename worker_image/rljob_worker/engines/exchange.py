"""An all-to-all that has a gradient."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def exchange(
    rows: Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Sends each rank its run of the rows, and joins the runs that arrive. Without counts, the runs are equal."""
    arrived: Tensor = _Exchange.apply(rows, group, sent, received)
    return arrived


class _Exchange(torch.autograd.Function):
    """torch's own gives a tensor that is still on its way, which kernels outside the dispatcher would read too soon."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.way_back = group, received, sent
        arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return exchange(gradient, *ctx.way_back), None, None, None
