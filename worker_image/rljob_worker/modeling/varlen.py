"""On a GPU, a whole pack's attention is one call of torch's variable-length flash kernel."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn


def has_flash_kernel(value: Tensor) -> bool:
    width = value.shape[-1]
    return (
        value.is_cuda
        and value.dtype in (torch.bfloat16, torch.float16)
        and width % 8 == 0
        and width <= 256
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


@dataclass(frozen=True)
class VariableLengths:
    """The kernel wants each run of queries beside all of its keys, so a trunk's keys are repeated for its branches."""

    key_sources: Tensor
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, trees: Iterable[tuple[int, tuple[int, ...]]], device: torch.device) -> Self:
        sources: list[Tensor] = []
        queries: list[int] = []
        end = 0
        for trunk, branches in trees:
            shared = torch.arange(end, end := end + trunk)
            sources.append(shared)
            queries.append(trunk)
            for branch in filter(None, branches):
                sources.append(torch.cat([shared, torch.arange(end, end := end + branch)]))
                queries.append(branch)
        keys = [len(source) for source in sources]
        query_bounds, key_bounds = (
            torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device) for sizes in (queries, keys)
        )
        return cls(torch.cat(sources).to(device), query_bounds, key_bounds, max(queries), max(keys))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        # Heads are repeated here because torch 2.11's kernel takes no grouped ones.
        repeats = query.shape[1] // key.shape[1]
        keys, values = (
            tensor[0].transpose(0, 1).index_select(0, self.key_sources).repeat_interleave(repeats, 1).to(value.dtype)
            for tensor in (key, value)
        )
        # With fewer queries than keys, the kernel aligns them at the end, as a branch needs.
        output = varlen_attn(
            query[0].transpose(0, 1).contiguous().to(value.dtype),
            keys,
            values,
            self.query_bounds,
            self.key_bounds,
            self.most_queries,
            self.most_keys,
            scale=scale,
            window_size=(-1 if window is None else window - 1, 0),
        )
        assert isinstance(output, Tensor)
        return output[None]
