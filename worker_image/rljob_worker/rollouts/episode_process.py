"""Rank 0's handle on the process that runs its episodes."""

import itertools
import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress

from rljob_worker.core.records import Example, Sample
from rljob_worker.generation.base import Sampling
from rljob_worker.rollouts import episode_child
from rljob_worker.rollouts.episode_child import Finished, Run, Setup, Status
from rljob_worker.rollouts.fleet.members import Release
from rljob_worker.runtime.reporting import Reporter

# With -m its classes would live in `__main__`, and the two sides could not unpickle each other's.
_PROGRAM = f"from {episode_child.__name__} import main; main()"
_CLOSE_SECONDS = 10


class EpisodeProcess:
    """A new interpreter: a fork would inherit this one's threads and keep a copy of its weights alive."""

    def __init__(self, setup: Setup, reporter: Reporter) -> None:
        self.finished: dict[int, tuple[Sample, ...]] = {}  # by ticket
        self.status = Status()
        self._reporter = reporter
        self._tickets = itertools.count()
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._send(setup)

    def publish(self, release: Release) -> None:
        """Episodes started from now on sample from this version or a later one."""
        self._send(release)

    def start(self, example: Example, samples_per_prompt: int, sampling: Sampling) -> int:
        ticket = next(self._tickets)
        self._send(Run(ticket, example, samples_per_prompt, sampling))
        return ticket

    def listen(self, seconds: float) -> bool:
        """Takes in what it has said, waiting this long for a first word. Raises what it failed with."""
        heard = False
        while self._connection.poll(0 if heard else seconds):
            heard = True
            try:
                message = self._connection.recv()
            except (EOFError, ConnectionError):
                raise RuntimeError(f"the rollout process ended with exit code {self._process.wait()}") from None
            if isinstance(message, Exception):
                raise message
            if isinstance(message, Finished):
                self.finished[message.ticket] = message.samples
            else:
                self.status = message
                for warning in self.status.warnings:
                    self._reporter.warn(warning)
        return heard

    def close(self) -> None:
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        self._process.kill()
        self._process.wait()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # `listen` will say why it ended
            self._connection.send(message)
