"""One worker as a local process: starting it, asking how it is doing, and stopping it."""

import http.client
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Protocol

from rljob_api import protocol
from rljob_api.lifecycle import Worker, WorkerId
from rljob_api.protocol import Assignment, Outcome, Report
from rljob_worker.runtime.machine import die_with_parent

_REPLY_SECONDS = 2.0


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...

    def send_signal(self, number: int, /) -> None: ...


# From the environment, the working directory and the log (None: this terminal) to a running worker.
Starter = Callable[[Mapping[str, str], Path, IO[bytes] | None], Process]


def start_python(environment: Mapping[str, str], directory: Path, log: IO[bytes] | None) -> Process:
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "rljob_worker"],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Ctrl-C is the runner's to pass on
        preexec_fn=partial(die_with_parent, os.getpid()),
    )


class LocalWorker:
    def __init__(self, worker: WorkerId, assignment: Assignment, process: Process, token: str) -> None:
        self.assignment, self.process, self._token = assignment, process, token
        self.state = Worker(worker, placed_at=time.time())

    def observe(self) -> Worker:
        state, now = self.state, time.time()
        if state.ended_at is not None:
            return state
        if self.process.poll() is not None:
            self.state = replace(state, ended_at=now, outcome=self._last_words())
        elif state.kill_at is not None and now >= state.kill_at:
            self.kill()
        elif report := self._ask():
            self.state = replace(state, up=True, silent_since=None, report=report)
        elif state.up and state.silent_since is None:
            self.state = replace(state, silent_since=now)
        return self.state

    def stop(self) -> None:
        if self.state.kill_at is None:
            grace = self.assignment.grace_seconds if self.state.silent_since is None else _REPLY_SECONDS
            self.state = replace(self.state, kill_at=time.time() + grace)
            self.process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def _ask(self) -> Report | None:
        connection = http.client.HTTPConnection(self.assignment.host, self.assignment.port, timeout=_REPLY_SECONDS)
        try:
            connection.request("GET", protocol.REPORT_ROUTE, headers={"Authorization": f"Bearer {self._token}"})
            reply = connection.getresponse()
            return Report.model_validate_json(reply.read(protocol.MAX_REPLY_BYTES)) if reply.status == 200 else None
        except (OSError, ValueError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    def _last_words(self) -> Outcome | None:
        try:
            return Outcome.model_validate_json(Path(self.assignment.outcome_file).read_bytes())
        except (OSError, ValueError):
            return None
