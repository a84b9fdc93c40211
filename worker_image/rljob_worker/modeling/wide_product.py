"""A matrix product whose result is not rounded to its factors' type. In bfloat16, a logit of 20 has steps of 0.125."""

import torch
from torch import Tensor

from rljob_worker.modeling.cpu.products import product
from rljob_worker.modeling.leaves import Leaf


def _plain(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T` in float32."""
    return inputs.float() @ weight.float().T


def _on_tensor_cores(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(inputs, weight.T, out_dtype=torch.float32)


wide_product = Leaf(
    "the output layer",
    _plain,
    lambda like: [(like(99, 256), like(400, 256)), (like(99, 256), like(256, 400).T)],
    cuda=_on_tensor_cores,
    cpu=product,
)
