"""A layer's steps between its matrix products. Each keeps only its inputs, and on a GPU is one kernel each way.

Tokens are the first dimension. The arithmetic is in float32, whatever the tensors' type.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rljob_worker.modeling.cuda.fusing import fused
from rljob_worker.modeling.leaves import Function, Leaf


def normalize(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Divides by the root mean square, and scales by `weight`."""
    normed: Tensor = (_Normalize.apply if torch.is_grad_enabled() else _normalize)(hidden, weight, epsilon)
    return normed


def rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Rotary positions. The first half of the sines is negated."""
    rotated: Tensor = (_Rotate.apply if torch.is_grad_enabled() else _rotate)(heads, cos, signed_sin, 1)
    return rotated


def gate(gates: Tensor, up: Tensor) -> Tensor:
    gated: Tensor = (_Gate.apply if torch.is_grad_enabled() else _gate)(gates, up)
    return gated


def _inverse_size(hidden: Tensor, epsilon: float) -> Tensor:
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


def _plain_normalize(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (hidden * _inverse_size(hidden, epsilon)).mul_(weight).to(hidden.dtype)


def _plain_normalize_back(d_normed: Tensor, hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    scale = _inverse_size(hidden, epsilon)
    unit = hidden * scale
    pull = unit * d_normed
    d_weight = pull.flatten(0, -2).sum(0).to(weight.dtype)
    d_hidden = unit.mul_(-pull.mul_(weight).mean(-1, keepdim=True)).addcmul_(d_normed, weight).mul_(scale)
    return d_hidden.to(hidden.dtype), d_weight


def _plain_rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor, direction: int) -> Tensor:
    swapped = heads.roll(heads.shape[-1] // 2, -1)
    return (heads.float() * cos).addcmul_(swapped, signed_sin, value=direction).to(heads.dtype)


def _plain_gate(gates: Tensor, up: Tensor) -> Tensor:
    return silu(gates.float()).mul_(up).to(up.dtype)


def _plain_gate_back(d_gated: Tensor, gates: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gates = torch.ops.aten.silu_backward(d_gated.float() * up, gates.float())
    return d_gates.to(up.dtype), _plain_gate(gates, d_gated)


def _leaf(name: str, plain: Function, shapes: list[tuple[int, ...]], *numbers: float) -> Leaf:
    return Leaf(name, plain, lambda like: [(*(like(*shape) for shape in shapes), *numbers)], cuda=fused(plain))


_ROWS = (99, 256)
_normalize = _leaf("the norm", _plain_normalize, [_ROWS, (256,)], 0.1)
_normalize_back = _leaf("the norm's gradient", _plain_normalize_back, [_ROWS, _ROWS, (256,)], 0.1)
_rotate = _leaf("rotary positions", _plain_rotate, [(99, 4, 64), (99, 1, 64), (99, 1, 64)], -1)
_gate = _leaf("the gated activation", _plain_gate, [_ROWS] * 2)
_gate_back = _leaf("the gated activation's gradient", _plain_gate_back, [_ROWS] * 3)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Any:
        ctx.save_for_backward(hidden, weight)
        ctx.epsilon, ctx.again, ctx.normed = epsilon, _Normalize.again, None
        return _normalize(hidden, weight, epsilon)

    @staticmethod
    def again(ctx: Any) -> Any:
        if ctx.normed is None:  # several projections ask
            ctx.normed = _normalize(*ctx.saved_tensors, ctx.epsilon)
        return ctx.normed

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor) -> Any:
        ctx.normed = None
        return *_normalize_back(d_normed, *ctx.saved_tensors, ctx.epsilon), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, signed_sin: Tensor, direction: int) -> Any:
        ctx.angles, ctx.direction = (cos, signed_sin), direction
        return _rotate(heads, cos, signed_sin, direction)

    @staticmethod
    def backward(ctx: Any, d_rotated: Tensor) -> Any:
        return _rotate(d_rotated, *ctx.angles, -ctx.direction), None, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, up: Tensor) -> Any:
        ctx.save_for_backward(gates, up)
        ctx.again = _Gate.again
        return _gate(gates, up)

    @staticmethod
    def again(ctx: Any) -> Any:
        return _gate(*ctx.saved_tensors)

    @staticmethod
    def backward(ctx: Any, d_gated: Tensor) -> Any:
        return _gate_back(d_gated, *ctx.saved_tensors)
