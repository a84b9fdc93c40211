"""Float32 products whose weights are held in 16 bits, where that loses nothing.

With few rows, reading the weights is half the cost. Most models are published in 16 bits, and frozen weights stay so.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

_ROUNDING = torch.finfo(torch.float32).eps / 2


def fits_in_half(matrix: Tensor) -> bool:
    """Whether float16 changes it no more than float32's own rounding may. Of bfloat16, it rounds only the tiniest."""
    has_kernel = torch.backends.quantized.engine in ("x86", "fbgemm")
    return has_kernel and bool(matrix.half().float().sub_(matrix).norm() <= _ROUNDING * matrix.norm())


def packed_in_half(matrices: list[Tensor]) -> list[Any]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # FBGEMM packs on one thread
        return list(pool.map(torch.ops.quantized.linear_prepack_fp16, matrices))


def half_product(inputs: Tensor, packed: Any) -> Tensor:
    """`inputs @ matrix.T`. The inputs are not rounded, and the sums are float32."""
    outputs: Tensor = torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
    return outputs
