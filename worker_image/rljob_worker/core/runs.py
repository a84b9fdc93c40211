"""Indexing of a tensor that is made of runs, one for each sequence."""

import torch
from torch import Tensor


def positions_of_runs(lengths: Tensor, chosen: Tensor) -> Tensor:
    sizes = lengths[chosen]
    shifts = (lengths.cumsum(0) - lengths)[chosen] - (sizes.cumsum(0) - sizes)
    return torch.arange(int(sizes.sum()), device=lengths.device) + shifts.repeat_interleave(sizes)


def take_runs(tensors: list[Tensor], lengths: Tensor, chosen: Tensor) -> list[Tensor]:
    """Of each tensor, a copy of the chosen runs. Copying stretches is many times quicker than indexing values."""
    stretches = [[0, 0]]
    for size, end in zip(lengths[chosen].tolist(), lengths.cumsum(0)[chosen].tolist(), strict=True):
        if stretches[-1][1] == end - size:
            stretches[-1][1] = end
        elif size:
            stretches.append([end - size, end])
    return [torch.cat([tensor[start:end] for start, end in stretches]) for tensor in tensors]
