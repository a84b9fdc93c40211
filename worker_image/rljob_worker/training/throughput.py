"""How many operations a second a device can do: the denominator of the metric `mfu`."""

from functools import cache

import torch

from rljob_api.hardware import find_gpu
from rljob_worker.modeling.cpu.products import product
from rljob_worker.runtime.devices import least_seconds


@cache
def peak_operations(device: torch.device) -> float:
    """A known GPU's stated figure. For any other device, the rate of one large matrix product."""
    if device.type == "cpu":
        return _measured(torch.ones(768, 768))
    if known := find_gpu(torch.cuda.get_device_name(device)):
        return known.operations
    return _measured(torch.ones(8192, 8192, dtype=torch.float16, device=device))


def _measured(matrix: torch.Tensor) -> float:
    return 2 * len(matrix) ** 3 / least_seconds(lambda: product(matrix, matrix)[0, 0].item(), 4)
