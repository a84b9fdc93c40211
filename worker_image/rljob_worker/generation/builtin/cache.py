"""Keys and values of the running sequences, each in a row of its own, and attention over them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rljob_worker.modeling.attention import Segments


class Cache:
    """Running sequences fill the first rows without gaps, so a decoding step attends over a view, not a copy."""

    def __init__(self) -> None:
        self._rows = self._length = 0
        self._layers: dict[int, Tensor] = {}  # [key or value, row, head, position, width]

    def reserve(self, rows: int, length: int) -> None:
        if rows <= self._rows and length <= self._length:
            return
        kept_rows, kept_length = min(rows, self._rows), min(length, self._length)
        self._rows, self._length = rows, length
        for index in list(self._layers):
            old = self._layers.pop(index)
            self.layer(index, old[0])[:, :kept_rows, :, :kept_length] = old[:, :kept_rows, :, :kept_length]

    def layer(self, index: int, key: Tensor) -> Tensor:
        if index not in self._layers:
            # Zeros, since attention multiplies masked values by 0, which would not cancel a stray NaN.
            self._layers[index] = key.new_zeros(2, self._rows, key.shape[1], self._length, key.shape[3])
        return self._layers[index]

    def move(self, source: int, target: int, length: int) -> None:
        for stored in self._layers.values():
            stored[:, target, :, :length] = stored[:, source, :, :length]


@dataclass(frozen=True)
class Prefill:
    """Packed attention that also stores each packed token in the rows of all sequences that share it."""

    cache: Cache
    segments: Segments
    sources: Tensor
    rows: Tensor
    positions: Tensor

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        new = torch.cat([key, value]).permute(2, 0, 1, 3)
        self.cache.layer(layer, key)[:, self.rows, :, self.positions] = new[self.sources]
        return self.segments.attend(layer, query, key, value, scale, window)


@dataclass(frozen=True)
class Decode:
    """One new token for each of the first rows, at these positions."""

    cache: Cache
    positions: Tensor
    length: int
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        _, key_heads, rows, width = key.shape
        stored = self.cache.layer(layer, key)
        stored[:, torch.arange(rows, device=key.device), :, self.positions] = torch.cat([key, value]).permute(
            2, 0, 1, 3
        )
        keys, values = stored[:, :rows, :, : self.length]
        # The query heads that share a key head pose as several queries of it, so keys are read once and not copied.
        queries = query[0].transpose(0, 1).reshape(rows, key_heads, -1, width)
        output = scaled_dot_product_attention(queries, keys, values, self._mask(window, query), scale=scale)
        return output.reshape(1, rows, -1, width)

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        if window not in self._masks:
            distance = self.positions[:, None, None, None] - torch.arange(self.length, device=like.device)
            hidden = (distance < 0) | (distance >= (window or self.length))
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
        return self._masks[window]
