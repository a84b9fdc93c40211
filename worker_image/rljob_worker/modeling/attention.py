"""Our attention function. It asks the `segments` argument of the model's forward which tokens see which."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rljob_worker.modeling.blockwise import Blockwise
from rljob_worker.modeling.paths import Run, Unshared, causal_mask
from rljob_worker.modeling.varlen import VariableLengths, has_flash_kernel

ATTENTION = "rljob"


class Attends(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width]."""


class _Kernel(Protocol):
    """Attention within one pack, set up once for all the layers that have the same window."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor: ...


@dataclass(frozen=True)
class Segments:
    """Attention within packed sequences, at the cost of each one's square and not the whole pack's."""

    runs: tuple[Run, ...]
    _kernels: dict[int | None, _Kernel] = field(default_factory=dict, repr=False, compare=False)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._kernels:
            self._kernels[window] = _kernel_for(value)(Unshared.of(self.runs, value.device), window, value)
        return self._kernels[window].attend(query, key, value, scale)


def _kernel_for(value: Tensor) -> Callable[[Unshared, int | None, Tensor], _Kernel]:
    return Blockwise if value.is_cpu else VariableLengths if has_flash_kernel(value) else OneByOne


class OneByOne:
    """A call for each sequence, which any device can do."""

    def __init__(self, layout: Unshared, window: int | None, like: Tensor) -> None:
        self._layout = layout
        self._masks = [
            None if queries == keys <= (window or keys) else causal_mask(queries, keys, window, like)
            for queries, keys in zip(layout.queries, layout.keys, strict=True)
        ]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layout = self._layout
        # One split, whose gradient is one concatenation. Each slice's would be a tensor as long as the pack.
        keys, values = (layout.repeated(tensor).split(layout.keys, 2) for tensor in (key, value))
        outputs = [
            scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            for q, k, v, mask in zip(query.split(layout.queries, 2), keys, values, self._masks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: Attends,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    return segments.attend(module.layer_idx, query, key, value, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _attention)
