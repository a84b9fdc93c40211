"""Large float32 matrix products on a CPU go through oneDNN.

torch's own go through MKL, which leaves AVX-512 unused on AMD processors and is then half as fast.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# oneDNN compiles a kernel for every new shape, which a small product does not repay.
MIN_MULTIPLICATIONS = 1 << 23
# With AVX2 alone, MKL trains a layer about a tenth faster. oneDNN still wins on packed weights and the output layer.
REROUTE_LAYERS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter)
    return plain and tensor.is_cpu and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, with no gradient. The weight may be pre-packed."""
    if weight.is_mkldnn or _pays(inputs, weight):
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs
    return nn.functional.linear(inputs, weight, bias)


def reroute_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if REROUTE_LAYERS and type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)


def _pays(inputs: Tensor, weight: Tensor) -> bool:
    return suits_onednn(weight) and inputs.numel() * len(weight) >= MIN_MULTIPLICATIONS


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    outputs: Tensor = (
        _Linear.apply(inputs, weight, layer.bias) if _pays(inputs, weight) else type(layer).forward(layer, inputs)
    )
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        d_rows, rows = d_outputs.flatten(0, -2), inputs.flatten(0, -2)
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(d_outputs, weight.T) if for_inputs else None,
            _weight_gradient(d_rows, rows, weight) if for_weight else None,
            d_rows.sum(0) if for_bias else None,
        )


def _weight_gradient(d_rows: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Laid out like the weight, or autograd would copy it."""
    return product(d_rows.T, rows.T) if weight.is_contiguous() else product(rows.T, d_rows.T).T
