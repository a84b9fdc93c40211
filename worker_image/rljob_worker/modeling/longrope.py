"""A `longrope` model encodes every position of an input anew once that input is longer than a certain length.

transformers decides by the longest row of a batch. Here each token is predicted as if its prefix were the whole input,
so that neither its neighbours nor what follows it matter, and the generator can do the same.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def switch_of(config: Any) -> int | None:
    """The longest input that keeps the first encoding, for a model that has two."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def encode_rows_apart(model: Any) -> None:
    """For padded rows."""
    for module in _encoders(model):
        module.forward = partial(_row_by_row, module.forward)


def encode_both_ways(model: Any) -> None:
    """For a pack, in which `~position` asks for the second encoding."""
    for module in _encoders(model):
        module.forward = partial(_by_sign, module.forward, switch_of(model.config))


def _encoders(model: Any) -> Iterator[Any]:
    return (module for module in model.modules() if getattr(module, "rope_type", None) == "longrope")


def _row_by_row(encode: Callable[..., Any], hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(torch.cat, zip(*(encode(hidden, row[None]) for row in position_ids), strict=True)))


def _by_sign(encode: Callable[..., Any], switch: Any, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    first, second = encode(hidden, position_ids.clamp(min=0)), encode(hidden, pad(~position_ids, (0, 1), value=switch))
    is_first = position_ids[..., None] >= 0
    return tuple(torch.where(is_first, one, other[:, :-1]) for one, other in zip(first, second, strict=True))
