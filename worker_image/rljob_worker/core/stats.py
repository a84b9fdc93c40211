"""The numbers of one line of metrics.jsonl."""

import operator
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from rljob_worker.runtime.ranks import Ranks

Numbers = Tensor | float | list[float]


class Stats:
    """Every rank records the whole batch's numbers, so only times and memory differ between ranks.

    A name may be recorded many times in a step. A mean is over all the values, never a mean of means.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._scope = ""
        self._values: dict[str, float] = {}
        self._denominators: dict[str, float] = {}
        self._seconds: dict[str, float] = {}

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Inside it, names start with `name/`."""
        outer, self._scope = self._scope, f"{self._scope}{name}/"
        try:
            yield
        finally:
            self._scope = outer

    def mean(self, name: str, values: Numbers, weight: float = 1) -> None:
        """Each value counts `weight` times."""
        if count := _doubles(values).numel() * weight:
            self._fold(name, _doubles(values) * weight, torch.sum, operator.add)
            self._denominators[self._scope + name] = self._denominators.get(self._scope + name, 0) + count

    def total(self, name: str, values: Numbers) -> None:
        self._fold(name, values, torch.sum, operator.add)

    def minimum(self, name: str, values: Numbers) -> None:
        self._fold(name, values, torch.min, min)

    def maximum(self, name: str, values: Numbers) -> None:
        self._fold(name, values, torch.max, max)

    def set(self, metrics: Mapping[str, float]) -> None:
        self._values |= {self._scope + name: value for name, value in metrics.items()}

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Adds the seconds spent inside it to `time/name`."""
        key, start = f"time/{self._scope}{name}", time.perf_counter()
        yield
        self._seconds[key] = self._seconds.get(key, 0) + time.perf_counter() - start

    def collect(self) -> dict[str, float]:
        """All that was recorded since the last call, with the slowest rank's times and the largest's memory."""
        metrics = {
            name: value / self._denominators[name] if name in self._denominators else value
            for name, value in self._values.items()
        }
        for costs in self._ranks.all_gather(self._seconds | _peak_memory(self._ranks.device)):
            metrics |= {name: max(cost, metrics.get(name, 0)) for name, cost in costs.items()}
        self._values, self._denominators, self._seconds = {}, {}, {}
        return metrics

    def _fold(
        self, name: str, values: Numbers, reduce: Callable[[Tensor], Tensor], join: Callable[[float, float], float]
    ) -> None:
        if not _doubles(values).numel():
            return
        key, value = self._scope + name, float(reduce(_doubles(values)))
        value = int(value) if value.is_integer() else value
        self._values[key] = join(self._values[key], value) if key in self._values else value


def _doubles(values: Numbers) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64).detach()


def _peak_memory(device: torch.device) -> dict[str, float]:
    unit = 1 if sys.platform == "darwin" else 1024
    peaks: dict[str, float] = {"memory/peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if device.type == "cuda":
        peaks["memory/peak_device_bytes"] = torch.cuda.max_memory_allocated(device)
    return peaks
