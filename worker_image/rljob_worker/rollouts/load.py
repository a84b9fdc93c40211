"""Measures how the fleet keeps up with the trainer, for the life cycle to size it by. It reads no clock."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from rljob_api.protocol import Load

# The means are over this many batches, and over more if those took less than this long.
_BATCHES, _SECONDS = 10, 60.0


@dataclass
class Timing:
    """Of one group. A call's seconds include its wait for a server."""

    started_at: float
    last_token_at: float = 0.0
    call_seconds: float = 0.0
    call_tokens: int = 0  # each call's longest completion: its samples run side by side
    longest_sample: int = 0
    # Of any request to a server so far. A weight update empties the servers, so some requests meet no queue.
    fastest_token_seconds: float = 0.0

    def add_call(self, began: float, ended: float, longest: int) -> None:
        self.last_token_at = ended
        self.call_seconds += ended - began
        self.call_tokens += longest


class LoadMeter:
    """Any thread may use it."""

    def __init__(self, report: Callable[[Load], None]) -> None:
        self._report, self._lock = report, threading.Lock()
        self._servers, self._changed_at, self._taken_at = 0, 0.0, 0.0
        self._weights_heard_at, self._transfer_seconds = 0.0, 0.0
        self._batches: deque[dict[str, float]] = deque()

    def note_servers(self, servers: int, now: float) -> None:
        """What was measured says nothing of a fleet of another size."""
        with self._lock:
            if servers != self._servers:
                self._servers, self._changed_at = servers, now
                self._batches.clear()
                self._report(Load(servers=servers))

    def note_weights(self, in_service: bool, now: float) -> None:
        """Whether a server has had the newest weights since the last call. No further server shortens that wait."""
        with self._lock:
            if self._servers and not in_service:
                self._transfer_seconds += now - self._weights_heard_at
            self._weights_heard_at = now

    def note_batch(self, groups: Sequence[Timing], asked_at: float, now: float) -> None:
        """The trainer has taken a batch, which it had asked for at `asked_at`."""
        with self._lock:
            before, self._taken_at = self._taken_at, now
            transfer, self._transfer_seconds = self._transfer_seconds, 0.0
            groups = [group for group in groups if group.call_tokens]
            if not groups or not before or min(group.started_at for group in groups) < self._changed_at:
                return
            last = max(groups, key=lambda group: group.last_token_at)
            self._batches.append(
                {
                    "seconds": now - before,
                    "late_seconds": max(last.last_token_at - asked_at, 0),
                    "early_seconds": max(asked_at - last.last_token_at, 0),
                    "waiting_seconds": now - asked_at,
                    "generating_seconds": last.longest_sample * last.call_seconds / last.call_tokens,
                    "transfer_seconds": transfer,
                    "longest_tokens": last.longest_sample,
                    "token_seconds": sum(each.call_seconds for each in groups) / sum(e.call_tokens for e in groups),
                    "fastest_token_seconds": min(each.fastest_token_seconds for each in groups),
                }
            )
            batches = self._batches
            while (
                len(batches) > _BATCHES and sum(each["seconds"] for each in batches) - batches[0]["seconds"] > _SECONDS
            ):
                batches.popleft()
            means = {name: fmean(each[name] for each in batches) for name in batches[0]}
            means["fastest_token_seconds"] = min(each["fastest_token_seconds"] for each in batches)
            # Each batch began with a wait for its weights. If versions overtake each other, that is overstated.
            means["generating_seconds"] -= min(means.pop("transfer_seconds"), means["generating_seconds"] / 2)
            self._report(Load(servers=self._servers, batches=len(batches), **means))
