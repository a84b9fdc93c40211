"""Our attention function. It asks the `segments` argument of the model's forward which tokens see which."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rljob_worker.modeling.varlen import VariableLengths, has_flash_kernel

ATTENTION = "rljob"


class Attends(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width]."""


class Tree(NamedTuple):
    """A shared prefix, followed in the pack by its continuations. Each sees the prefix and itself."""

    trunk: int
    branches: tuple[int, ...] = ()


@dataclass(frozen=True)
class Segments:
    """Attention within packed trees, at the cost of each sequence's square and not the whole pack's."""

    trees: tuple[Tree, ...]
    _masks: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict, repr=False, compare=False)
    _flat: list[VariableLengths] = field(default_factory=list, repr=False, compare=False)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if not has_flash_kernel(value):
            return self._one_by_one(query, key, value, scale, window)
        if not self._flat:
            self._flat.append(VariableLengths.of(self.trees, query.device))
        return self._flat[0].attend(query, key, value, scale, window)

    def _one_by_one(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        sizes = [size for tree in self.trees for size in (tree.trunk, *tree.branches)]
        # One split, whose gradient is one concatenation. Each slice's would be a tensor as long as the pack.
        parts = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True)
        outputs = []
        for tree in self.trees:
            trunk_query, trunk_key, trunk_value = next(parts)
            outputs.append(self._causal(trunk_query, trunk_key, trunk_value, scale, window))
            for _ in tree.branches:
                own_query, own_key, own_value = next(parts)
                if own_query.shape[2]:
                    seen = torch.cat([trunk_key, own_key], 2), torch.cat([trunk_value, own_value], 2)
                    outputs.append(self._causal(own_query, *seen, scale, window))
        return torch.cat(outputs, 1)

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """The queries are the last of the keys' positions."""
        queries, keys = query.shape[2], key.shape[2]
        mask = None
        if queries != keys or (window is not None and window < keys):
            if (queries, keys, window) not in self._masks:
                allowed = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
                allowed = allowed if window is None else allowed.triu(keys - queries - window + 1)
                self._masks[queries, keys, window] = query.new_zeros(queries, keys).masked_fill(~allowed, -torch.inf)
            mask = self._masks[queries, keys, window]
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2)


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
