"""How many operations a second a device can do: the denominator of the metric `mfu`."""

import time
from functools import cache

import torch

from rljob_worker.modeling.cpu.products import product

# NVIDIA's figures for dense 16-bit products, in TFLOP/s. The first that is part of a GPU's name counts.
_DATASHEETS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
}


@cache
def peak_operations(device: torch.device) -> float:
    """A known GPU's stated figure. For any other device, the rate of one large matrix product."""
    if device.type == "cpu":
        return _measured(torch.ones(768, 768))
    name = torch.cuda.get_device_name(device)
    if stated := next((rate for model, rate in _DATASHEETS.items() if model in name and "MIG" not in name), None):
        return stated * 1e12
    return _measured(torch.ones(8192, 8192, dtype=torch.float16, device=device))


def _measured(matrix: torch.Tensor) -> float:
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * len(matrix) ** 3 / min(seconds)
