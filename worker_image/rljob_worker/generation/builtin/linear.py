"""The generator's linear layers. On a CPU their weights are pre-packed for oneDNN, which makes few rows much faster."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rljob_worker.modeling.products import product, suits_onednn

_TYPICAL_ROWS = 32


class Linear(nn.Module):
    """With a `split`, it keeps this rank's slice along that dimension of the weight."""

    def __init__(self, transposed: bool, split: int | None, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self._transposed, self._split = transposed, split
        self._group = None if split is None else group
        self.unload()

    def unload(self) -> None:
        self.matrix = torch.empty(0)
        self.offset: Tensor | None = None

    def load(self, attribute: str, tensor: Tensor) -> None:
        if attribute == "bias":
            # Partial products are summed over the group, so one rank alone adds the bias.
            partial = self._group is not None and self._split == 1
            self.offset = self._slice(tensor) if not partial else tensor if dist.get_rank(self._group) == 0 else None
        else:
            self.matrix = self._slice(tensor.T if self._transposed else tensor).contiguous()

    def pack(self) -> None:
        """Call it once, after everything is loaded."""
        self.matrix = _packed(self.matrix)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = product(inputs, self.matrix, self.offset)
        if self._split == 1:
            dist.all_reduce(outputs, group=self._group)
        return outputs

    def _slice(self, tensor: Tensor) -> Tensor:
        if self._group is None or self._split is None:
            return tensor
        return tensor.chunk(self._group.size(), self._split)[self._group.rank()].clone()


class Joined:
    """Layers with the same input as one product, since with few rows every call counts. It takes their weights over."""

    def __init__(self, parts: Sequence[Linear]) -> None:
        self._parts = parts
        self.unload()

    def unload(self) -> None:
        self._matrix = torch.empty(0)
        self._offset: Tensor | None = None

    def pack(self) -> None:
        self._widths = [len(part.matrix) for part in self._parts]
        self._matrix = _packed(torch.cat([part.matrix for part in self._parts]))
        offsets = [part.offset for part in self._parts if part.offset is not None]
        self._offset = torch.cat(offsets) if offsets else None
        for part in self._parts:
            part.unload()

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        return product(inputs, self._matrix, self._offset).split_with_sizes(self._widths, -1)


def _packed(matrix: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS) if suits_onednn(matrix) else matrix
