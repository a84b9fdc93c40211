"""Spreads an empty stage over its ranks: DTensor along m, then FSDP2 along d and c."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from rljob_worker.engines.grid import Grid
from rljob_worker.engines.native.experts import experts_of
from rljob_worker.engines.stage import Stage
from rljob_worker.engines.tensor_plan import Split
from rljob_worker.weights.pieces import Piece


def split_tensors(model: Any, plan: dict[str, Split], grid: Grid) -> None:
    for name, module in list(model.named_modules()):
        if plan.get(name) in ("columns", "rows"):
            by_columns = plan[name] == "columns"
            for linear in _linears(module, by_columns):
                parallelize_module(linear, grid.mesh("tensor"), ColwiseParallel() if by_columns else RowwiseParallel())


def _linears(module: Any, by_columns: bool) -> list[nn.Module]:
    """An adapter is split on its wide side, like the layer that it is on."""
    if not hasattr(module, "base_layer"):
        return [module]
    return [module.base_layer, *(module.lora_B if by_columns else module.lora_A).values()]


def shard_data(stage: Stage, grid: Grid, dtype: torch.dtype, reshard_after_forward: bool) -> None:
    """Layer by layer. Embeddings and the head, which may be tied, stay together in the root."""
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    shard = partial(fully_shard, mp_policy=precision, reshard_after_forward=reshard_after_forward)
    for experts in experts_of(stage).values() if grid.layout.expert > 1 else ():
        # Only among the ranks that hold the same experts, so that none ever gathers the others.
        shard(experts, mesh=grid.mesh("expert_shard"), shard_placement_fn=partial(_even_cut, grid))
    for layer in stage.layers():
        shard(layer, mesh=grid.mesh("shard"))
    fully_shard(stage, mesh=grid.mesh("shard"), mp_policy=precision)
    for module in stage.modules():
        if isinstance(module, FSDPModule):
            # Losses are weighted for the whole batch, so gradients add up and are not averaged.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _even_cut(grid: Grid, stacked: Tensor) -> Shard:
    """Between experts or, where a rank has too few of them for that, within each."""
    ranks, own = grid.size("expert_shard"), len(stacked) // grid.size("expert")
    return Shard(1 if own % ranks and stacked.shape[1] % ranks == 0 else 0)


def keep_whole(stage: Stage, more_follow: bool) -> None:
    """Call it before each micro-batch. Then an update gathers the weights once, and reduces the gradients once."""
    assert isinstance(stage, FSDPModule)
    stage.set_requires_gradient_sync(not more_follow)
    stage.set_reshard_after_backward(not more_follow)


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_piece(name: str, tensor: Tensor, cuts: int | None) -> Piece:
    """Gathered along all but its first `cuts` dimensions, if that is given."""
    tensor = tensor.detach() if cuts != 0 else whole(tensor)
    if not isinstance(tensor, DTensor):
        return Piece.of(name, tensor)
    if cuts and any(getattr(each, "dim", 0) >= cuts for each in tensor.placements):
        kept = [each if getattr(each, "dim", 0) < cuts else Replicate() for each in tensor.placements]
        tensor = tensor.redistribute(placements=kept)
    _, start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return Piece(name, tuple(tensor.shape), tuple(start), tensor.to_local())


@torch.no_grad()
def keep_own_part(target: Tensor, source: Tensor) -> None:
    if isinstance(target, DTensor):
        source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None).to_local()
        target = target.to_local()
    target.copy_(source)


def copies(tensor: Tensor, grid: Grid) -> int:
    """How many of the stage's ranks hold the same part of the tensor."""
    count = grid.layout.shards * grid.layout.tensor
    if isinstance(tensor, DTensor):
        for dimension, placement in enumerate(tensor.placements):
            count //= 1 if placement.is_replicate() else tensor.device_mesh.size(dimension)
    return count
