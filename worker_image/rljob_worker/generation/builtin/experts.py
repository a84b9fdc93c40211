"""The generator's experts on a CPU, pre-packed like its linear layers: in a decoding step each gets only a few rows."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rljob_worker.modeling.cpu.products import packed_for_few_rows, product, suits_onednn

MATRICES = ("gate_up_proj", "down_proj")
_COARSE = 16


class PackedExperts:
    """It takes the place of the module's forward and of its matrices. Its biases and its gate stay the module's."""

    def __init__(self, module: Any) -> None:
        self._module, self._matrices = module, dict[str, list[Tensor]]()
        self.size = sum(getattr(module, name).numel() for name in MATRICES)
        for name in MATRICES:
            delattr(module, name)
        module.forward = self._forward

    @staticmethod
    def suits(module: Any, like: Tensor) -> bool:
        """`like` has the model's type and device."""
        return suits_onednn(like) and module.has_gate and not getattr(module, "has_post_expert_norm", False)

    def load(self, name: str, stacked: Tensor) -> None:
        self._matrices.pop(name, None)
        each = stacked.mT if self._module.is_transposed else stacked
        self._matrices[name] = [packed_for_few_rows(matrix.float().contiguous()) for matrix in each.unbind()]

    def unload(self) -> None:
        self._matrices.clear()

    def _forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        tokens, counts = order // chosen.shape[1], experts.bincount().tolist()
        inner = self._module._apply_gate(self._products(MATRICES[0], hidden[tokens], counts))
        outputs = self._products(MATRICES[1], inner, counts).mul_(weights.flatten()[order, None])
        return torch.zeros_like(hidden).index_add_(0, tokens, outputs)

    def _products(self, name: str, rows: Tensor, counts: list[int]) -> Tensor:
        biases = getattr(self._module, f"{name}_bias") if self._module.has_bias else [None] * len(counts)
        parts = zip(accumulate(counts, initial=0), counts, self._matrices[name], biases, strict=False)
        rows = pad(rows, (0, 0, 0, _COARSE))
        own = [product(rows[at : at + _rounded(n)], matrix, bias)[:n] for at, n, matrix, bias in parts if n]
        return torch.cat(own)


def _rounded(rows: int) -> int:
    """oneDNN compiles a kernel for each number of rows and keeps few, so an expert reads on into the next one's."""
    return rows + -rows % (4 if rows <= _COARSE else _COARSE)
