"""The first rank's handle on its children. A thread takes in what they say while the rank trains."""

import itertools
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from weakref import WeakKeyDictionary

from rljob_worker.core.records import Example, Group
from rljob_worker.generation.base import Sampling
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.episode import Rules, Task
from rljob_worker.rollouts.fleet.bookings import Turn
from rljob_worker.rollouts.fleet.members import Release
from rljob_worker.rollouts.load import LoadMeter, Timing
from rljob_worker.rollouts.processes import child
from rljob_worker.rollouts.processes.episodes import EpisodeSetup, Finished, Run, run_episodes
from rljob_worker.rollouts.processes.fleet import keep_fleet
from rljob_worker.rollouts.processes.sizing import episode_processes, rewards_of_process
from rljob_worker.runtime.channel import Link
from rljob_worker.runtime.machine import usable_cpus
from rljob_worker.runtime.pinned_code import pinned
from rljob_worker.weights.staging import Version

# With -m its classes would live in `__main__`, and the two sides could not unpickle each other's.
_PROGRAM = f"from {child.__name__} import main; main()"
_CLOSE_SECONDS = 10


@dataclass
class _Child:
    """A new interpreter: a fork would inherit this one's threads and keep a copy of its weights alive."""

    process: subprocess.Popen[bytes]
    link: Link
    heard_at: float = 0
    numbers: dict[str, int] = field(default_factory=dict)
    running: dict[Turn, tuple[Example, Future[Group]]] = field(default_factory=dict)

    @classmethod
    def start(cls, siblings: list[Link]) -> "_Child":
        ours, theirs = Link.pair()
        descriptors = [link.fileno() for link in (theirs, *siblings)]
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)],
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        for link in (theirs, *siblings):
            link.close()
        return cls(process, ours)

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # the listener will say why it ended
            self.link.send(message)


class Crew:
    def __init__(self, config: RolloutsConfig, rules: Rules) -> None:
        self._reporter, self._age_ranks = config.reporter, itertools.count()
        self._failure: BaseException | None = None
        self._meter = LoadMeter(config.reporter.load)
        self._timings: WeakKeyDictionary[Future[Group], Timing] = WeakKeyDictionary()
        spec, count = config.spec, episode_processes(config.spec, usable_cpus())
        pairs = [Link.pair() for _ in range(count)]
        self._keeper = _Child.start([link for link, _ in pairs])
        self._players = [_Child.start([link]) for _, link in pairs]
        self._children = [self._keeper, *self._players]
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._keeper.send(child.Setup(keep_fleet, config.assignment, spec))
        for index, player in enumerate(self._players):
            own = rewards_of_process(spec, index, count), config.folder, rules, config.schedule.total_steps
            player.send(EpisodeSetup(run_episodes, config.assignment, spec, *own, pinned()))

    def publish(self, release: Release) -> None:
        """From any thread."""
        self._keeper.send(release)

    def start(
        self, example: Example, samples: int, sampling: Sampling, oldest: Version, wants_experts: bool = False
    ) -> Future[Group]:
        """It samples from that version or a later one, as soon as there is one."""
        player, turn = min(self._players, key=lambda each: len(each.running)), Turn(next(self._age_ranks), oldest)
        group: Future[Group] = Future()
        player.running[turn] = example, group
        player.send(Run(turn, Task.of(example, samples, sampling, wants_experts)))
        return group

    def note_taken(self, batch: Sequence[Future[Group]], asked_at: float) -> None:
        """The trainer has these finished groups, which it asked for at that monotonic time."""
        self._meter.note_batch([self._timings[group] for group in batch], asked_at, time.monotonic())

    def numbers(self) -> Counter[str]:
        """What they have reported, added up."""
        return sum((Counter(each.numbers) for each in self._children), Counter())

    def all_heard_within(self, seconds: float) -> bool:
        return all(time.monotonic() - each.heard_at < seconds for each in self._children)

    def check(self) -> None:
        """Raises what one of them failed with."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        for each in self._children:
            with suppress(OSError):
                each.link.hang_up()
        self._listener.join(_CLOSE_SECONDS)
        for each in self._children:
            each.process.kill()
            each.process.wait()
        self._listener.join()
        for each in self._children:
            each.link.close()
            for _, group in each.running.values():
                group.cancel()

    def _listen(self) -> None:
        """Until all have ended."""
        alive = {each.link.fileno(): each for each in self._children}
        while alive:
            for descriptor in sorted(set(alive) & set(wait(list(alive)))):
                try:
                    self._take(alive[descriptor], alive[descriptor].link.receive())
                except EOFError:
                    code = alive.pop(descriptor).process.wait()
                    self._failure = self._failure or RuntimeError(f"a rollout process ended with exit code {code}")
                except Exception as error:
                    self._failure = self._failure or error

    def _take(self, sender: _Child, message: Exception | Finished | child.Status) -> None:
        sender.heard_at = time.monotonic()
        if isinstance(message, Exception):
            raise message
        if isinstance(message, Finished):
            example, group = sender.running.pop(message.turn)
            self._timings[group] = message.timing
            group.set_result(Group(example, message.samples))
        else:
            sender.numbers = message.numbers
            if sender is self._keeper:
                numbers = self.numbers()
                self._meter.note_servers(numbers["servers"], sender.heard_at)
                self._meter.note_weights(bool(numbers["newest_in_service"]), sender.heard_at)
                self._reporter.backlog(numbers["backlog"])
            for warning in message.warnings:
                self._reporter.warn(warning)
