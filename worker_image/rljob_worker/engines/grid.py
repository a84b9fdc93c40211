"""A rank's place in a layout, and the process groups along each of its dimensions."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rljob_api.allocation import Layout
from rljob_worker.runtime.ranks import Ranks

# `shard` is data and context together. Experts cut it anew: `expert` ranks hold different ones, and
# `expert_shard` ranks the same.
Dimension = Literal["pipeline", "data", "context", "tensor", "shard", "expert_shard", "expert"]

# Ways to arrange the same ranks. Neighbours differ in the last dimension.
_ARRANGEMENTS: tuple[tuple[Dimension, ...], ...] = (
    ("pipeline", "shard", "tensor"),
    ("pipeline", "data", "context", "tensor"),
    ("pipeline", "expert_shard", "expert", "tensor"),
)


@dataclass(frozen=True)
class Grid:
    """Along a dimension of size 1, collectives do nothing, so one device needs no process group."""

    layout: Layout
    ranks: Ranks

    def connect(self) -> None:
        """All ranks must make groups together, which the stages of a pipeline could not do once they compute."""
        for dimension in ("context", "expert"):
            if self.size(dimension) > 1:
                self.mesh(dimension)

    def size(self, dimension: Dimension) -> int:
        return _size(self.layout, dimension)

    def index(self, dimension: Dimension, rank: int | None = None) -> int:
        """This rank's, or another's."""
        order = _arrangement_with(dimension)
        stride = math.prod(map(self.size, order[order.index(dimension) + 1 :]))
        return (self.ranks.rank if rank is None else rank) // stride % self.size(dimension)

    def last_rank_of(self, data_index: int) -> int:
        """Of the ranks that compute on the same sequences, the one that has their outputs."""
        return ((self.layout.pipeline - 1) * self.layout.data + data_index) * self.layout.context * self.layout.tensor

    @property
    def is_lead(self) -> bool:
        """Whether it speaks for the ranks of its stage that compute on the same sequences."""
        return self.index("tensor") == self.index("context") == 0

    @property
    def is_first_stage(self) -> bool:
        return self.index("pipeline") == 0

    @property
    def is_last_stage(self) -> bool:
        return self.index("pipeline") == self.layout.pipeline - 1

    def mesh(self, dimension: Dimension) -> DeviceMesh:
        if dimension == "data" and self.layout.context == 1:
            dimension = "shard"  # the same ranks, so no more groups are made
        return _mesh(self.layout, _arrangement_with(dimension), self.ranks.device.type)[dimension]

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


def _size(layout: Layout, dimension: Dimension) -> int:
    derived = {"shard": layout.shards, "expert_shard": layout.shards // layout.expert}
    return derived.get(dimension) or getattr(layout, dimension)


def _arrangement_with(dimension: Dimension) -> tuple[Dimension, ...]:
    return next(order for order in _ARRANGEMENTS if dimension in order)


# Making a group is a collective and costs device memory, so models with one layout share theirs.
@cache
def _mesh(layout: Layout, order: tuple[Dimension, ...], device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, tuple(_size(layout, dimension) for dimension in order), mesh_dim_names=order)


@cache
def _host_mesh(layout: Layout) -> DeviceMesh:
    return init_device_mesh("cpu", (layout.pipeline, layout.shards * layout.tensor), mesh_dim_names=("stages", "stage"))


@cache
def _end_stages(layout: Layout) -> dist.ProcessGroup | None:
    width = layout.shards * layout.tensor
    pairs = [[rank, layout.devices - width + rank] for rank in range(width)]
    group, _ = dist.new_subgroups_by_enumeration(pairs)
    return group
