"""The generator's experts on a CPU, pre-packed like its linear layers: in a decoding step each gets only a few rows."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rljob_worker.modeling.cpu.half_weights import HalfMatrices, fits_in_half
from rljob_worker.modeling.cpu.products import packed_for_few_rows, product, suits_onednn

MATRICES = ("gate_up_proj", "down_proj")
_COARSE = 16


class _FullMatrices:
    def __init__(self, matrices: list[Tensor]) -> None:
        self._packed = list(map(packed_for_few_rows, matrices))

    def products(self, rows: Tensor, counts: list[int]) -> list[Tensor]:
        parts = zip(accumulate(counts, initial=0), counts, self._packed, strict=False)
        rows = pad(rows, (0, 0, 0, _COARSE))
        return [product(rows[at : at + _rounded(n)], matrix)[:n] for at, n, matrix in parts if n]


class PackedExperts:
    """It takes the place of the module's forward and of its matrices. Its biases and its gate stay the module's."""

    def __init__(self, module: Any) -> None:
        self._module, self._matrices = module, dict[str, _FullMatrices | HalfMatrices]()
        self.size = sum(getattr(module, name).numel() for name in MATRICES)
        for name in MATRICES:
            delattr(module, name)
        module.forward = self._forward

    @staticmethod
    def suits(module: Any, like: Tensor) -> bool:
        """`like` has the model's type and device."""
        return suits_onednn(like) and module.has_gate and not getattr(module, "has_post_expert_norm", False)

    def load(self, name: str, stacked: Tensor) -> None:
        each = stacked.mT if self._module.is_transposed else stacked
        matrices = [matrix.float().contiguous() for matrix in each.detach().unbind()]
        if not (isinstance(held := self._matrices.get(name), HalfMatrices) and held.equals(matrices)):
            self._matrices.pop(name, None)
            del held
            self._matrices[name] = (HalfMatrices if all(map(fits_in_half, matrices)) else _FullMatrices)(matrices)

    def unload(self) -> None:
        self._matrices = {name: held for name, held in self._matrices.items() if isinstance(held, HalfMatrices)}

    def _forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        tokens, counts = order // chosen.shape[1], experts.bincount().tolist()
        inner = self._module._apply_gate(self._products(MATRICES[0], hidden.index_select(0, tokens), experts, counts))
        outputs = self._products(MATRICES[1], inner, experts, counts).mul_(weights.flatten()[order, None])
        return torch.zeros_like(hidden).index_add_(0, tokens, outputs)

    def _products(self, name: str, rows: Tensor, experts: Tensor, counts: list[int]) -> Tensor:
        outputs = torch.cat(self._matrices[name].products(rows, counts))
        return outputs.add_(getattr(self._module, f"{name}_bias")[experts]) if self._module.has_bias else outputs


def _rounded(rows: int) -> int:
    """oneDNN compiles a kernel for each number of rows and keeps few, so an expert reads on into the next one's."""
    return rows + -rows % (4 if rows <= _COARSE else _COARSE)
