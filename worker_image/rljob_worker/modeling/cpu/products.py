"""Float32 matrix products on a CPU, through the library that is faster there.

torch's own go through MKL. It is the faster on Intel's processors, but on AMD's it leaves AVX-512 unused.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rljob_worker.runtime.machine import has_intel_cpu

# oneDNN compiles a kernel for every new shape, which a small product does not repay.
MIN_MULTIPLICATIONS = 1 << 23
_FEW_ROWS = 32
ONEDNN_FORWARD = not has_intel_cpu()
# With AVX2 alone, MKL is about a tenth faster in a layer's backward pass, and where a shape comes only once.
ONEDNN_FAR_AHEAD = ONEDNN_FORWARD and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter)
    return plain and tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, with no gradient. The weight may be pre-packed."""
    if weight.is_mkldnn or _pays(inputs, weight):
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs
    return nn.functional.linear(inputs, weight, bias)


def unrepeated_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """For a number of rows that no other layer will have."""
    return (product if ONEDNN_FAR_AHEAD else nn.functional.linear)(inputs, weight)


def packed_for_few_rows(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _FEW_ROWS) if suits_onednn(weight) else weight


def input_gradient(d_outputs: Tensor, weight: Tensor) -> Tensor:
    """`d_outputs @ weight`."""
    return unrepeated_product(d_outputs, weight.T)


def weight_gradient(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left.T @ right`, on any device."""
    if not (ONEDNN_FAR_AHEAD and suits_onednn(left)):
        return torch.mm(left.T, right, out=out)
    gradient = product(left.T, right.T)
    return gradient if out is None else out.copy_(gradient)


def reroute_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)


def _pays(inputs: Tensor, weight: Tensor) -> bool:
    return ONEDNN_FORWARD and suits_onednn(weight) and inputs.numel() * len(weight) >= MIN_MULTIPLICATIONS


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    transposed = isinstance(layer, Conv1D)
    outputs: Tensor = (
        _Linear.apply(inputs, layer.weight, layer.bias, transposed)
        if suits_onednn(layer.weight) and not torch.is_autocast_enabled("cpu")
        else type(layer).forward(layer, inputs)
    )
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed = transposed
        return product(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias, _ = ctx.needs_input_grad
        d_rows, d_inputs, d_weight = d_outputs.flatten(0, -2), None, None
        if for_weight:
            factors = d_rows, inputs.flatten(0, -2)
            d_weight = weight_gradient(*(reversed(factors) if ctx.transposed else factors))
        if for_inputs:
            d_inputs = input_gradient(d_outputs, weight.T if ctx.transposed else weight)
        return d_inputs, d_weight, d_rows.sum(0) if for_bias else None, None
