"""Lets a matrix product add straight to a weight's gradient, so that no micro-batch makes a gradient of its own.

Autograd then never sees that share, so this is not for weights whose gradients a library reduces in a hook.
"""

import torch
from torch import Tensor, nn

_MARK = "adds_gradient_in_place"


def add_gradients_in_place(model: nn.Module) -> None:
    """Starts each trained weight's gradient at zero. Call it before every update's first micro-batch."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight)
            setattr(weight, _MARK, True)
    for layer in model.modules():
        if isinstance(layer, nn.Embedding):
            layer.sparse = True  # so that only the rows of the micro-batch's tokens are added


def running_gradient(weight: Tensor) -> Tensor | None:
    return weight.grad if hasattr(weight, _MARK) else None
