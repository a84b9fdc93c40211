"""Expert parallelism: each rank along e holds a run of a layer's experts, and tokens travel to those they chose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from rljob_worker.engines.exchange import exchange
from rljob_worker.engines.grid import Grid


def experts_of(model: nn.Module) -> dict[str, Any]:
    """The modules that follow transformers' interface for experts, and stack all their weights by expert."""

    def is_stacked(module: Any) -> bool:
        count = getattr(module, "num_experts", None)
        return all("." not in name and len(weight) == count for name, weight in module.named_parameters())

    return {name: each for name, each in model.named_modules() if hasattr(each, "is_transposed") and is_stacked(each)}


def spread_experts(model: nn.Module, grid: Grid) -> list[str]:
    """Returns the names of the weights that it spread."""
    names = []
    for path, experts in experts_of(model).items():
        for name, weight in list(experts.named_parameters()):
            spread = distribute_tensor(weight.detach(), grid.mesh("expert"), [Shard(0)], src_data_rank=None)
            experts.register_parameter(name, nn.Parameter(spread, weight.requires_grad))
            names.append(f"{path}.{name}")
        experts.forward = partial(_dispatch, experts, experts.forward, grid)
    return names


@torch.no_grad()
def keep_own_experts(target: Tensor, read: Callable[[int], Tensor], grid: Grid) -> None:
    """Fills this rank's part of a spread weight, one expert at a time."""
    assert isinstance(target, DTensor)
    count = len(target) // grid.size("expert")
    own, rows = range(grid.index("expert") * count, (grid.index("expert") + 1) * count), slice(None)
    if len(target.placements) > 1:  # FSDP has cut it again
        along = target.placements[0].dim  # type: ignore[attr-defined]
        size = -(-(target.shape[1] if along else count) // grid.size("expert_shard"))
        part = slice(grid.index("expert_shard") * size, (grid.index("expert_shard") + 1) * size)
        own, rows = (own, part) if along else (own[part], rows)
    for expert, place in zip(own, target.to_local(), strict=True):
        place.copy_(read(expert)[rows])


def _dispatch(
    experts: Any, compute: Callable[..., Tensor], grid: Grid, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The routing weights stay with the token, and are applied to what comes back."""
    ranks, group = grid.size("expert"), grid.group("expert")
    chosen, own = top_k_index.flatten(), experts.num_experts // ranks
    order = chosen.argsort(stable=True)
    leaving = chosen.new_zeros(experts.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    arriving = exchange(leaving, group)
    sent, received = torch.stack([leaving, arriving]).view(2, ranks, own).sum(2).tolist()
    rows = exchange(hidden.index_select(0, order // top_k_index.shape[1]), group, sent, received)
    wanted = torch.arange(own, device=chosen.device).repeat(ranks).repeat_interleave(arriving, output_size=len(rows))
    if not len(rows):  # it still joins the backward pass, in which the other ranks wait for it
        rows, wanted = rows.sum(0, keepdim=True), wanted.new_zeros(1)
    with _as_own_experts(experts, own):
        results = compute(rows, wanted[:, None], rows.new_ones(len(rows), 1))[: sum(received)]
    returned = exchange(results, group, received, sent).index_select(0, order.argsort())
    return (returned.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden.dtype)


@contextmanager
def _as_own_experts(experts: Any, count: int) -> Iterator[None]:
    """Inside it, the module looks to transformers like one that has only this rank's experts."""
    spread, total = dict(experts._parameters), experts.num_experts
    experts._parameters.update({name: weight.to_local() for name, weight in spread.items() if weight is not None})
    experts.num_experts = count
    try:
        yield
    finally:
        experts._parameters.update(spread)
        experts.num_experts = total
