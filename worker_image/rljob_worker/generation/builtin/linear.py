"""The generator's linear layers. On a CPU their weights are pre-packed for oneDNN, which makes few rows much faster."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rljob_worker.engines.tensor_plan import Split
from rljob_worker.modeling.cpu.products import packed_for_few_rows, product

ADAPTER_SIDES = ("down", "up")


class Linear(nn.Module):
    """Stands for layers with the same input, as one product, since with few rows every call counts.

    With a `split`, it keeps this rank's slice of each.
    """

    def __init__(self, layers: Sequence[Any], split: Split | None, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self._transposed, self._has_bias = isinstance(layers[0], Conv1D), layers[0].bias is not None
        self._split, self._group = split, group
        shapes = [self._slice(layer.weight.T if self._transposed else layer.weight).shape for layer in layers]
        self._widths, self._inputs = [shape[0] for shape in shapes], shapes[0][1]
        self.unload()

    def unload(self) -> None:
        self.matrix = torch.empty(0)
        self.bias: Tensor | None = None
        self._adapters: tuple[Tensor, Tensor] | None = None

    @property
    def weight(self) -> Tensor:
        """Some models look at it, for its type or its numbers."""
        matrix = self.matrix.to_dense()
        return matrix.T if self._transposed else matrix

    def make_room(self, dtype: torch.dtype, device: torch.device) -> None:
        """On a GPU, new weights take the old ones' place, so that graphs which read them stay valid."""
        if not self.matrix.is_cuda:
            self.matrix = torch.empty(sum(self._widths), self._inputs, dtype=dtype, device=device)
            self.bias = self.matrix.new_zeros(len(self.matrix)) if self._has_bias else None

    def load(self, index: int, attribute: str, tensor: Tensor) -> None:
        rows = slice(*list(accumulate(self._widths, initial=0))[index : index + 2])
        if attribute == "weight":
            self.matrix[rows] = self._slice(tensor.T if self._transposed else tensor)
        elif attribute in ADAPTER_SIDES:
            self._load_adapter(index, rows, attribute, tensor)
        elif self.bias is not None and self._split != "rows":
            self.bias[rows] = self._slice(tensor)
        elif self.bias is not None and dist.get_rank(self._group) == 0:
            self.bias[rows] = tensor  # partial products are summed over the group, so one rank alone adds it

    def pack(self) -> None:
        """Call it once, after everything is loaded."""
        self.matrix = packed_for_few_rows(self.matrix)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = product(inputs, self.matrix, self.bias)
        if self._adapters:
            down, up = self._adapters
            outputs.view(-1, len(up)).addmm_(inputs.flatten(0, -2) @ down.T, up.T)
        if self._split == "rows":
            dist.all_reduce(outputs, group=self._group)
        return outputs

    def apart(self, inputs: Tensor) -> Sequence[Tensor]:
        return self.forward(inputs).split_with_sizes(self._widths, -1)

    def _load_adapter(self, index: int, rows: slice, side: str, tensor: Tensor) -> None:
        """The layers' adapters become one of a higher rank, whose `up` is block-diagonal."""
        rank = len(tensor) if side == "down" else tensor.shape[1]
        total, own = rank * len(self._widths), slice(rank * index, rank * (index + 1))
        zeros = self.matrix.new_zeros
        down, up = self._adapters = self._adapters or (zeros(total, self._inputs), zeros(len(self.matrix), total))
        if side == "down":
            down[own] = self._slice(tensor) if self._split == "rows" else tensor
        else:
            up[rows, own] = self._slice(tensor) if self._split == "columns" else tensor

    def _slice(self, tensor: Tensor) -> Tensor:
        if self._group is None or self._split is None:
            return tensor
        return tensor.chunk(self._group.size(), int(self._split == "rows"))[self._group.rank()]
