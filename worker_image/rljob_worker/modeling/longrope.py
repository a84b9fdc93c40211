"""A `longrope` model encodes every position of an input anew once that input is longer than a certain length.

transformers decides by the longest row of a batch. Here each token is predicted as if its prefix were the whole input,
so that neither its neighbours nor what follows it matter, and the generator can do the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def switch_of(config: Any) -> int | None:
    """The longest input that keeps the first encoding, for a model that has two."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def encode_rows_apart(model: Any) -> None:
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            module.forward = partial(_row_by_row, module.forward)


def _row_by_row(encode: Callable[..., Any], hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(torch.cat, zip(*(encode(hidden, row[None]) for row in position_ids), strict=True)))
