"""What a rank tells its supervisor, and the one thing that it hears back: the request to stop. No torch here."""

import json
import logging
import math
import mmap
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from rljob_api.protocol import MAX_EDITS, Load, WorkerRole
from rljob_api.status import Edit, Needs

log = logging.getLogger(__name__)

REHEARSAL_NOTE = "This is a rehearsal: a few steps on tiny random models. Its model and metrics mean nothing."
_SIGN_OF_LIFE_SECONDS = 0.25
_LOGGED_METRICS = ("reward", "loss", "kl", "grad_norm", "step_seconds")


class Preempted(Exception):
    """The worker was asked to stop, and did."""


class DeviceFault(Exception):
    """The node is to blame."""


class Outgrown(Exception):
    """The pods requested less than the models need."""

    def __init__(self, needs: dict[WorkerRole, Needs]) -> None:
        sizes = (f"{role} {(each.memory or 0) >> 30} and {(each.disk or 0) >> 30}" for role, each in needs.items())
        super().__init__(f"starts again, to request the GiB of memory and disk that a pod needs: {', '.join(sizes)}.")
        self.needs = needs


class StopFlag:
    """Shared with every process that is forked after it is made."""

    def __init__(self) -> None:
        self._byte = mmap.mmap(-1, 1)

    def set(self) -> None:
        self._byte[0] = 1

    def is_set(self) -> bool:
        return self._byte[0] == 1


class Reporter:
    """Any thread may use it. `Reporter()` has no supervisor, and only logs."""

    def __init__(self, pipe: BinaryIO | None = None, stop: StopFlag | None = None, logs_steps: bool = True) -> None:
        self._pipe, self._stop, self._logs_steps = pipe, stop or StopFlag(), logs_steps
        self._lock = threading.Lock()
        self._activity, self._last_sign = "", -math.inf
        self._warned: set[str] = set()

    @property
    def stop_requested(self) -> bool:
        """True on this pod only. Ranks must agree on it before they act."""
        return self._stop.is_set()

    def progress(self, activity: str = "") -> None:
        """A sign of life. Cheap enough to call for every token. With no activity, the last one stands."""
        now, activity = time.monotonic(), activity or self._activity
        if activity != self._activity or now - self._last_sign > _SIGN_OF_LIFE_SECONDS:
            self._activity, self._last_sign = activity, now
            self.send("progress", activity=activity)

    def step(self, step: int, total_steps: int, metrics: Mapping[str, Any]) -> None:
        finite = {name: value for name, value in metrics.items() if _is_finite(value) and name != "step"}
        if self._logs_steps and finite:
            shown = "".join(f" {name}={finite[name]:.4g}" for name in _LOGGED_METRICS if name in finite)
            log.info("step %d/%d%s", step, total_steps, shown)
        self.send("progress", step=step, total_steps=total_steps, metrics=finite)

    def warn(self, text: str) -> None:
        """Shown in the job's status, once."""
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)
            self.send("warning", text=text)

    def waiting_for_servers(self, waiting: bool) -> None:
        """Time spent waiting for generation servers is not a stall."""
        self.send("waiting", waiting=waiting)

    def load(self, load: Load) -> None:
        self.send("load", load=load.model_dump())

    def backlog(self, samples: int) -> None:
        """Those that wait for a generation server or run on one."""
        self.send("backlog", samples=samples)

    def training_began(self) -> None:
        """From now on there is work to lose, so a request to stop waits for a checkpoint."""
        self.send("began")

    def checkpointed(self, step: int) -> None:
        self.send("progress", checkpoint_step=step)

    def edits(self, edits: Sequence[Edit]) -> None:
        self.send("edits", edits=[edit.model_dump() for edit in edits[-MAX_EDITS:]])

    def result(self, text: str) -> None:
        self.send("result", text=text)

    def send(self, kind: str, **fields: Any) -> None:
        if self._pipe is not None:
            with self._lock:
                self._pipe.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")
                self._pipe.flush()


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
