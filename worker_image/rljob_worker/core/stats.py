"""The numbers of one line of metrics.jsonl."""

import logging
import operator
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rljob_worker.runtime.ranks import Ranks

log = logging.getLogger(__name__)

Numbers = Tensor | float | list[float]

_Join = Callable[[float, float], float]
_JOINS: dict[str, _Join] = {"sums": operator.add, "counts": operator.add, "minima": min, "maxima": max, "costs": max}
_DOUBLES_AT_ONCE = 1 << 16


@dataclass
class _Recorded:
    """One rank's numbers."""

    sums: dict[str, float] = field(default_factory=dict)  # of means
    counts: dict[str, float] = field(default_factory=dict)
    minima: dict[str, float] = field(default_factory=dict)
    maxima: dict[str, float] = field(default_factory=dict)
    totals: dict[str, float] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)


class Stats:
    """Means, minima and maxima are over all ranks' values, so a rank may record its own or the whole batch's.

    A total is of values that every rank has alike. A name may be recorded many times in a step. A mean is over all
    the values, never a mean of means.
    """

    def __init__(self, ranks: Ranks, warn: Callable[[str], None] = log.warning) -> None:
        self._ranks, self._warn = ranks, warn
        self._scope = ""
        self._own = _Recorded()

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
        for doubles in _doubles(values) if weight else ():
            _fold(self._own.sums, {self._scope + name: float(doubles.sum()) * weight}, operator.add)
            _fold(self._own.counts, {self._scope + name: len(doubles) * weight}, operator.add)

    def total(self, name: str, values: Numbers) -> None:
        self._record(self._own.totals, name, values, torch.sum, operator.add)

    def minimum(self, name: str, values: Numbers) -> None:
        self._record(self._own.minima, name, values, torch.min, min)

    def maximum(self, name: str, values: Numbers) -> None:
        self._record(self._own.maxima, name, values, torch.max, max)

    def set(self, metrics: Mapping[str, float]) -> None:
        """A mean that is recorded under the same name afterwards takes its place. A total is added to it."""
        for name, value in metrics.items():
            for recorded in vars(self._own).values():
                recorded.pop(self._scope + name, None)
            self._own.values[self._scope + name] = value

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Adds the seconds spent inside it to `time/name`."""
        key, start = f"time/{self._scope}{name}", time.perf_counter()
        yield
        _fold(self._own.costs, {key: time.perf_counter() - start}, operator.add)

    def collect(self) -> dict[str, float]:
        """A collective. All that was recorded since the last call, with the slowest rank's times and largest memory."""
        own, self._own, joined = self._own, _Recorded(), _Recorded()
        own.costs |= _peak_memory(self._ranks.device)
        for recorded in self._ranks.all_gather(own):
            self._check_alike(joined.totals, recorded.totals)
            for kind, numbers in vars(recorded).items():
                _fold(getattr(joined, kind), numbers, _JOINS.get(kind, lambda first, _: first))
        metrics = joined.values
        for numbers, join in ((joined.totals, operator.add), (joined.minima, min), (joined.maxima, max)):
            _fold(metrics, numbers, join)
        return metrics | {name: total / joined.counts[name] for name, total in joined.sums.items()} | joined.costs

    def _check_alike(self, totals: dict[str, float], others: dict[str, float]) -> None:
        for name in sorted(totals.keys() & others.keys()):
            if abs(totals[name] - others[name]) > 0:
                self._warn(
                    f"The total {name} differs between ranks, so the first rank's is logged. If it is over tokens, "
                    "give `stats.total` the result of `batch.sum_per_sequence`."
                )

    def _record(
        self,
        into: dict[str, float],
        name: str,
        values: Numbers,
        reduce: Callable[[Tensor], Tensor],
        join: _Join,
    ) -> None:
        for value in (float(reduce(doubles)) for doubles in _doubles(values)):
            _fold(into, {self._scope + name: int(value) if value.is_integer() else value}, join)


def _fold(into: dict[str, float], numbers: Mapping[str, float], join: _Join) -> None:
    for name, value in numbers.items():
        # `min` and `max` would lose a NaN that comes second.
        into[name] = join(into[name], value) if name in into and value == value else value


def _doubles(values: Numbers) -> Iterator[Tensor]:
    """In pieces, so that a step's tokens are never all held as doubles."""
    flat = torch.as_tensor(values, dtype=None if isinstance(values, Tensor) else torch.float64).detach().flatten()
    return (piece.double() for piece in flat.split(_DOUBLES_AT_ONCE) if len(piece))


def _peak_memory(device: torch.device) -> dict[str, float]:
    unit = 1 if sys.platform == "darwin" else 1024
    peaks: dict[str, float] = {"memory/peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if device.type == "cuda":
        peaks["memory/peak_device_bytes"] = torch.cuda.max_memory_allocated(device)
    return peaks
