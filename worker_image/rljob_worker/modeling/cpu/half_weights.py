"""Float32 products whose weights are held in 16 bits, where that loses nothing.

With few rows, reading the weights is half the cost. Most models are published in 16 bits, and frozen weights stay so.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

_ROUNDING = torch.finfo(torch.float32).eps / 2
# Exact, as a power of two. With it, float16 holds every bfloat16 from 3e-8 to 255.
_SCALE = 256


def fits_in_half(matrix: Tensor) -> bool:
    """Whether that changes it no more than float32's own rounding may."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    scaled = matrix * _SCALE
    return bool(scaled.half().float().sub_(scaled).norm() <= _ROUNDING * scaled.norm())


class HalfMatrices:
    """Packing takes as long as dozens of decoding steps, so they are worth keeping while they do not change."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self._checksums, scaled = list(map(_checksum, matrices)), [matrix * _SCALE for matrix in matrices]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # FBGEMM packs on one thread
            self._packed = list(pool.map(torch.ops.quantized.linear_prepack_fp16, scaled))

    def equals(self, matrices: list[Tensor]) -> bool:
        return all(_checksum(matrix) == own for matrix, own in zip(matrices, self._checksums, strict=True))

    def products(self, rows: Tensor, counts: list[int]) -> list[Tensor]:
        """`rows @ matrix.T`, with so many rows for each matrix. The rows are not rounded, and the sums are float32."""
        parts = zip((rows / _SCALE).split_with_sizes(counts), counts, self._packed, strict=False)
        return [torch.ops.quantized.linear_dynamic_fp16(own, packed) for own, count, packed in parts if count]


def _checksum(matrix: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(matrix.numpy().data)
