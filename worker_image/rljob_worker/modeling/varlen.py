"""On a GPU, a whole pack's attention is one call of torch's variable-length flash kernel."""

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rljob_worker.modeling.paths import Unshared


def has_flash_kernel(value: Tensor) -> bool:
    width = value.shape[-1]
    return (
        value.is_cuda
        and value.dtype in (torch.bfloat16, torch.float16)
        and width % 8 == 0
        and width <= 256
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )


class VariableLengths:
    def __init__(self, layout: Unshared, window: int | None, like: Tensor) -> None:
        self._layout, self._window = layout, window
        self._bounds = [torch.tensor(bounds, dtype=torch.int32, device=like.device) for bounds in layout.bounds()]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Heads are repeated here because torch 2.11's kernel takes no grouped ones.
        repeats = query.shape[1] // key.shape[1]
        keys, values = (
            self._layout.repeated(tensor)[0].transpose(0, 1).repeat_interleave(repeats, 1).to(value.dtype)
            for tensor in (key, value)
        )
        # With fewer queries than keys, the kernel aligns them at the end, as a shared prefix needs.
        output = varlen_attn(
            query[0].transpose(0, 1).contiguous().to(value.dtype),
            keys,
            values,
            self._bounds[0],
            self._bounds[1],
            max(self._layout.queries),
            max(self._layout.keys),
            scale=scale,
            window_size=(-1 if self._window is None else self._window - 1, 0),
        )
        assert isinstance(output, Tensor)
        return output[None]
