"""Keeps about half as many activations, by computing the cheap ones again in the backward pass.

An elementwise product or a SiLU saves its inputs anyway, so whatever saves its result can have it from those.
A function of our own offers the same by setting `again` on its context.
"""

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor


def cheap_results_recomputed() -> AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    node = tensor.grad_fn
    if hasattr(node, "again"):
        return node
    if node is None or type(tensor) is not Tensor or node.name() not in ("MulBackward0", "SiluBackward0"):
        return tensor.detach()
    # A product saves a factor only if the other one needs a gradient.
    return node if all(source is not None for source, _ in node.next_functions) else tensor.detach()


def _unpack(saved: Any) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    with torch.no_grad():
        if hasattr(saved, "again"):
            return cast(Tensor, saved.again(saved))
        if saved.name() == "SiluBackward0":
            return torch.nn.functional.silu(saved._saved_self)
        return torch.mul(saved._saved_self, saved._saved_other)
