"""A run's metrics in a bounded number of points, however many steps it has.

Points are for drawing. What a page writes out as a number is kept beside them, from the steps themselves.
"""

import math
from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from statistics import fmean
from typing import Any, NamedTuple, Self, TypeGuard

MAX_METRICS = 96
SPARKLINE_POINTS = 32
RECENT_STEPS = 20
# The times of a step that do not overlap.
STEP_PARTS = {
    "time/rollouts": "Waiting for rollouts",
    "time/data": "Reading data",
    "time/rew_inf": "Reward models",
    "time/prepare": "Log-probabilities and advantages",
    "time/actor_train": "Actor update",
    "time/critic_train": "Critic update",
    "time/publish": "Publishing weights",
}

_MAX_NAME_LENGTH = 128
_MAX_STEP = 1 << 53
_LARGEST = 3e38  # of a 32-bit float
# A mean would hide the one step at which these blew up, so their points also keep the extremes.
_SPIKY = ("reward", "loss", "kl", "grad_norm", "staleness")


class Figures(NamedTuple):
    """Of one metric over the whole run. `step` is the last that has it."""

    step: int
    last: float
    low: float
    high: float


class _Series:
    """One metric. A point with a count of 0 has no value. Arrays, since the operator holds every running job's."""

    def __init__(self, spiky: bool) -> None:
        self.counts, self.means = array("I"), array("f")
        self.extremes = (array("f"), array("f")) if spiky else ()

    def add(self, point: int, count: int, mean: float, low: float, high: float) -> None:
        self.resize(point + 1)
        before = self.counts[point]
        self.counts[point] += count
        self.means[point] = (self.means[point] * before + mean * count) / (before + count)
        for column, pick, value in zip(self.extremes, (min, max), (low, high), strict=False):
            column[point] = pick(column[point], value) if before else value

    def resize(self, points: int) -> None:
        columns: list[array[Any]] = [self.counts, self.means, *self.extremes]
        for column in columns:
            del column[points:]
            column.extend([0] * (points - len(column)))

    def as_json(self, points: int) -> dict[str, Any]:
        self.resize(points)
        columns = zip(("mean", "low", "high"), (self.means, *self.extremes), strict=False)
        return {"count": self.counts.tolist()} | {
            key: [rounded(value) if count else None for value, count in zip(column, self.counts, strict=True)]
            for key, column in columns
        }


class Curves:
    """Each point is the mean of `width` steps. When there would be too many points, neighbours are merged."""

    def __init__(self, max_points: int) -> None:
        self.max_points, self.width = max_points, 1
        self.steps: list[int] = []  # the last step of each point
        self._series: dict[str, _Series] = {}
        self._figures: dict[str, Figures] = {}
        self._recent: deque[dict[str, float]] = deque(maxlen=RECENT_STEPS)  # the times of the last training steps
        self._has_more = False  # metrics than there is room for

    @property
    def last_step(self) -> int:
        return self.steps[-1] if self.steps else -1

    def extend(self, lines: Iterable[Any]) -> None:
        """Adds lines of metrics.jsonl. What is not a later step, or not a number, is passed over."""
        new, last = [], self.last_step
        for line in lines:
            if isinstance(line, dict) and type(line.get("step")) is int and last < line["step"] < _MAX_STEP:
                new.append(line)
                last = line["step"]
        self._make_room(last)
        for _, grouped in groupby(new, lambda line: self._bucket(line["step"])):
            group = list(grouped)
            point = self._point(group[-1]["step"])
            for name in dict.fromkeys(chain.from_iterable(group)):
                values = [value for line in group if is_number(value := line.get(name))]
                if values and name != "step":
                    self._add(name, point, len(values), sum(values) / len(values), min(values), max(values))
                    step = next(line["step"] for line in reversed(group) if is_number(line.get(name)))
                    self._note(name, Figures(step, values[-1], min(values), max(values)))
        timed = [line for line in new if is_number(line.get("step_seconds"))]
        for line in timed[-RECENT_STEPS:]:
            self._recent.append(
                {name: line[name] for name in ("step_seconds", *STEP_PARTS) if is_number(line.get(name))}
            )

    def values(self, name: str) -> list[float]:
        series = self._series.get(name)
        return [mean for mean, count in zip(series.means, series.counts, strict=True) if count] if series else []

    def glance(self) -> dict[str, Any]:
        """What the list of jobs shows of a run: a sparkline, and the recent pace that gives the time left."""
        values, recent = self.values("reward") or self.values("loss"), [times["step_seconds"] for times in self._recent]
        size = max(math.ceil(len(values) / SPARKLINE_POINTS), 1)
        return {
            "sparkline": [rounded(fmean(values[start : start + size])) for start in range(0, len(values), size)],
            "stepSeconds": fmean(recent) if recent else None,
        }

    def as_json(self) -> dict[str, Any]:
        series = {name: series.as_json(len(self.steps)) for name, series in self._series.items() if any(series.counts)}
        return {
            "width": self.width,
            "steps": list(self.steps),
            "series": series,
            "figures": {name: figures._asdict() for name, figures in self._figures.items()},
            "recent": list(self._recent),
            "hasMore": self._has_more,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], max_points: int) -> Self:
        curves = cls(max_points)
        curves.width = max(int(stored["width"]), 1)
        if "figures" not in stored and curves.width == 1:
            # Release 0.1.0 stored only points. While each is one step, the rest follows from them.
            names, means = list(stored["series"]), [columns["mean"] for columns in stored["series"].values()]
            curves.extend(
                dict(zip(["step", *names], row, strict=True)) for row in zip(stored["steps"], *means, strict=True)
            )
            return curves
        curves._add_points(stored["steps"], stored["series"])
        curves._figures = {name: Figures(**figures) for name, figures in stored.get("figures", {}).items()}
        for times in stored.get("recent", ()):
            curves._recent.append({name: float(times.get(name, 0)) for name in ("step_seconds", *times)})
        curves._has_more = bool(stored.get("hasMore"))
        return curves

    def _note(self, name: str, new: Figures) -> None:
        if name in self._series:
            old = self._figures.get(name, new)
            self._figures[name] = new._replace(low=min(old.low, new.low), high=max(old.high, new.high))

    def _make_room(self, last_step: int) -> None:
        width = self.width
        while self._bucket(last_step) + 2 > self.max_points:
            self.width *= 2
        if self.width != width:
            old = self.as_json()
            self.steps, self._series = [], {}
            self._add_points(old["steps"], old["series"])

    def _add_points(self, steps: Sequence[int], series: Mapping[str, Any]) -> None:
        points = [self._point(int(step)) for step in steps]
        for name, columns in series.items():
            means = columns["mean"]
            rows = zip(columns["count"], means, columns.get("low", means), columns.get("high", means), strict=True)
            for point, (count, mean, low, high) in zip(points, rows, strict=True):
                if count:
                    self._add(name, point, count, mean, low, high)

    def _bucket(self, step: int) -> int:
        """Step 0, the evaluation before training, keeps a point of its own."""
        return (step - 1) // self.width

    def _point(self, step: int) -> int:
        if self.steps and self._bucket(step) == self._bucket(self.steps[-1]):
            self.steps.pop()
        self.steps.append(step)
        return len(self.steps) - 1

    def _add(self, name: str, point: int, count: int, mean: float, low: float, high: float) -> None:
        if name not in self._series:
            # Room is kept for the metrics that matter most, whatever comes first.
            if name not in _SPIKY and (len(self._series) >= MAX_METRICS or len(name) > _MAX_NAME_LENGTH):
                self._has_more = True
                return
            self._series[name] = _Series(name in _SPIKY)
        self._series[name].add(point, count, mean, low, high)


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and -_LARGEST < value < _LARGEST


def rounded(value: float) -> float:
    return float(f"{value:.5g}")
