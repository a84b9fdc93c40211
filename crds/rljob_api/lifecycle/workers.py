"""What the life cycle is told about the world. A worker is a pod or a local process."""

from dataclasses import dataclass
from typing import NamedTuple

from rljob_api.protocol import Ending, Outcome, Report, WorkerRole

# How long past its grace period a worker may fail to stop before its node is taken for dead.
DEAD_NODE_SECONDS = 60


class Cause(NamedTuple):
    reason: str  # CamelCase
    message: str


class Obstacle(NamedTuple):
    """What keeps workers from being made, such as a missing file or a quota."""

    cause: Cause
    fatal: bool = False


class WorkerId(NamedTuple):
    role: WorkerRole
    number: int  # which trainer pod or generation server: an Assignment's index
    attempt: int  # all trainers share one; each server counts its own

    def __str__(self) -> str:
        return f"trainer {self.number}" if self.role == "trainer" else f"generation server {self.number}"


@dataclass(frozen=True)
class Worker:
    """A worker that exists, also one that has ended and not been removed. Times are Unix times."""

    id: WorkerId
    placed_at: float | None = None  # when it was given a machine
    node: str = ""  # that machine's name; empty on a laptop
    up: bool = False  # it has answered at least once
    silent_since: float | None = None  # it was up, and has not answered since then
    kill_at: float | None = None  # it was told to stop, and this is the end of its grace period
    ended_at: float | None = None
    outcome: Outcome | None = None  # its last words, or what is known in their place; may come before its end
    report: Report | None = None  # its latest
    waiting: Cause | None = None  # why it is not up yet

    @property
    def ready(self) -> bool:
        return self.up and (self.silent_since, self.kill_at, self.ended_at, self.outcome) == (None,) * 4

    @property
    def given_up_at(self) -> float | None:
        return None if self.kill_at is None else self.kill_at + DEAD_NODE_SECONDS

    @property
    def done(self) -> bool:
        return self.outcome is not None and self.outcome.ending is Ending.DONE
