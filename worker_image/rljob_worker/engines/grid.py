"""A rank's place in a layout, and the process groups along each of its dimensions."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rljob_api.allocation import Layout
from rljob_worker.runtime.ranks import Ranks

Dimension = Literal["pipeline", "data", "tensor"]


@dataclass(frozen=True)
class Grid:
    """Along a dimension of size 1, collectives do nothing, so one device needs no process group."""

    layout: Layout
    ranks: Ranks

    def size(self, dimension: Dimension) -> int:
        return getattr(self.layout, dimension)

    def index(self, dimension: Dimension, rank: int | None = None) -> int:
        """This rank's, or another's."""
        strides = {"tensor": 1, "data": self.layout.tensor, "pipeline": self.layout.tensor * self.layout.data}
        return (self.ranks.rank if rank is None else rank) // strides[dimension] % self.size(dimension)

    def last_rank_of(self, data_index: int) -> int:
        """Of the ranks that compute on the same sequences, the one that has their outputs."""
        return ((self.layout.pipeline - 1) * self.layout.data + data_index) * self.layout.tensor

    @property
    def is_lead(self) -> bool:
        """Whether it speaks for the ranks of its stage that compute on the same sequences."""
        return self.index("tensor") == 0

    @property
    def is_first_stage(self) -> bool:
        return self.index("pipeline") == 0

    @property
    def is_last_stage(self) -> bool:
        return self.index("pipeline") == self.layout.pipeline - 1

    def mesh(self, *dimensions: Dimension) -> DeviceMesh:
        return _mesh(self.layout, self.ranks.device.type)[dimensions]

    def host_mesh(self) -> DeviceMesh:
        """This stage's ranks in a row, for tensors in host memory."""
        return _host_mesh(self.layout)["stage"]

    def group(self, dimension: Dimension) -> dist.ProcessGroup:
        return self.mesh(dimension).get_group()

    def end_stages(self) -> dist.ProcessGroup | None:
        """The first and last stage, which each hold a copy of tied embeddings. None on the stages between."""
        return _end_stages(self.layout)

    def sum(self, tensor: Tensor, *dimensions: Dimension) -> Tensor:
        """In place."""
        for dimension in dimensions:
            if self.size(dimension) > 1:
                dist.all_reduce(tensor, group=self.group(dimension))
        return tensor

    def gather(self, tensor: Tensor, dimension: Dimension) -> list[Tensor]:
        if self.size(dimension) == 1:
            return [tensor]
        tensor = tensor.contiguous()
        parts = [tensor.new_empty(tensor.shape) for _ in range(self.size(dimension))]
        dist.all_gather(parts, tensor, group=self.group(dimension))
        return parts


# Making a group is a collective and costs device memory, so models with one layout share theirs.
@cache
def _mesh(layout: Layout, device_type: str) -> DeviceMesh:
    shape = (layout.pipeline, layout.data, layout.tensor)
    return init_device_mesh(device_type, shape, mesh_dim_names=("pipeline", "data", "tensor"))


@cache
def _host_mesh(layout: Layout) -> DeviceMesh:
    return init_device_mesh("cpu", (layout.pipeline, layout.data * layout.tensor), mesh_dim_names=("stages", "stage"))


@cache
def _end_stages(layout: Layout) -> dist.ProcessGroup | None:
    width = layout.data * layout.tensor
    pairs = [[rank, layout.devices - width + rank] for rank in range(width)]
    group, _ = dist.new_subgroups_by_enumeration(pairs)
    return group
