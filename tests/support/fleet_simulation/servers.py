"""The clock, and a server that batches continuously: its passes slow down with what it runs, and its cache fills."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rljob_worker.rollouts.load import Timing
from tests.support.fleet_simulation.workloads import PROMPT_TOKENS, SAMPLES, Workload

_REQUEST_SECONDS = 0.01


class Clock:
    def __init__(self) -> None:
        self.now, self._due, self._order = 1e6, [], itertools.count()

    def after(self, seconds: float, action: Callable, *arguments: object) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, arguments))

    def advance(self) -> None:
        self.now, _, action, arguments = heapq.heappop(self._due)
        action(*arguments)


@dataclass(eq=False)
class Group:
    """Its samples' work is spread evenly over the passes that the longest takes."""

    rank: int
    longest: int
    running: float  # samples, on average
    cached: float  # tokens, likewise
    timing: Timing
    turns_left: int
    passes_left: float = 0  # of this turn
    passes_done: float = 0
    called_at: float = 0
    sent_at: float = 0  # to its present server
    home: "Server | None" = None
    scored: bool = False

    def __lt__(self, other: "Group") -> bool:
        return self.rank < other.rank


class Server:
    def __init__(self, workload: Workload, clock: Clock, finished: Callable[[Group], None]) -> None:
        self._workload, self._clock, self._finished = workload, clock, finished
        self._queue: deque[Group] = deque()
        self._running: list[tuple[float, Group]] = []  # a heap, by the pass that ends each
        self._passes = self._samples = self._cached = self._counted_to = 0.0
        self._plan = self.load = 0

    def take(self, group: Group) -> None:
        self._catch_up()
        group.sent_at = self._clock.now
        self._queue.append(group)
        self.load += SAMPLES
        self._go_on()

    def hand_back(self) -> list[Group]:
        """It empties its cache too."""
        self._catch_up()
        for end, group in self._running:
            self._reply(group, group.passes_left - (end - self._passes))
            group.passes_left = end - self._passes
        groups = [*self._queue, *(group for _, group in self._running)]
        for group in groups:
            group.home = None
        self._queue, self._running, self._samples, self._cached, self._plan = deque(), [], 0, 0, self._plan + 1
        self.load = 0
        return groups

    def _reply(self, group: Group, passes: float) -> None:
        group.passes_done += passes
        if passes >= 1:
            seconds = (self._clock.now - group.sent_at + _REQUEST_SECONDS) / passes
            group.timing.fastest_token_seconds = min(group.timing.fastest_token_seconds or seconds, seconds)

    def _pass_seconds(self) -> float:
        workload = self._workload
        return workload.pass_seconds + self._samples * workload.sample_seconds + self._cached * workload.cached_seconds

    def _catch_up(self) -> None:
        if (seconds := self._clock.now - self._counted_to) > 0:
            self._passes, self._counted_to = self._passes + seconds / self._pass_seconds(), self._clock.now

    def _go_on(self) -> None:
        workload = self._workload
        while self._queue and (not self._running or self._cached + self._queue[0].cached <= workload.cache_tokens):
            group = self._queue.popleft()
            if group.home is not self:  # all others wait while its tokens so far are read
                read = PROMPT_TOKENS + group.passes_done * group.running
                self._counted_to += read * workload.sample_seconds / 3
            group.home = self
            self._samples, self._cached = self._samples + group.running, self._cached + group.cached
            heapq.heappush(self._running, (self._passes + group.passes_left, group))
        self._plan += 1
        if self._running:
            seconds = max(self._running[0][0] - self._passes, 0) * self._pass_seconds()
            self._clock.after(self._counted_to - self._clock.now + seconds, self._finish, self._plan)

    def _finish(self, plan: int) -> None:
        if plan == self._plan:
            self._catch_up()
            _, group = heapq.heappop(self._running)
            self._samples, self._cached = self._samples - group.running, self._cached - group.cached
            self._reply(group, group.passes_left)
            self.load -= SAMPLES
            self._go_on()
            self._finished(group)
