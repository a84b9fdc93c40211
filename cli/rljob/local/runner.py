"""Runs one job: it shows the life cycle its processes, and starts and stops them as that decides."""

import json
import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Self

from rljob.local.devices import Devices
from rljob.local.history import begin, only_run_in
from rljob.local.order import DEFAULT_OUTPUTS, Placed
from rljob.local.process import LocalWorker, Starter, start_python
from rljob.local.status_files import StatusFiles
from rljob.local.surroundings import environment, working_directory
from rljob_api import protocol
from rljob_api.auto.choice import with_choice
from rljob_api.lifecycle import WorkerId, decide
from rljob_api.manifest import Manifest
from rljob_api.plan import make_plan
from rljob_api.protocol import Assignment
from rljob_api.status import JobStatus, Phase
from rljob_worker.output.lines import live_folder
from rljob_worker.output.store import Store, usable

LOOPBACK = "127.0.0.1"
# Nothing here is waiting for the machine, so a stopping trainer may finish a long step. A second Ctrl-C does not wait.
_GRACE_SECONDS = {"trainer": 600.0, "generation": 15.0}
_RETRY_SECONDS = 1.0


class LocalRun:
    """Enter it, and call `tick` until it is `over`. Leaving it kills whatever still runs."""

    def __init__(
        self, manifest: Manifest, placed: Placed, verbose: bool = False, starter: Starter = start_python
    ) -> None:
        self.job, self.spec, self.plan = placed.job, placed.job.spec, make_plan(placed.job.spec)
        with usable("--output", placed.output):
            self.store = Store(placed.output)
        self.home = self.store.local or Path(DEFAULT_OUTPUTS, self.job.name).absolute()  # of the lock and the logs
        self.logs = self.home / "logs"
        self.live_folder = self.home  # of the metrics and samples so far
        self.workers: dict[WorkerId, LocalWorker] = {}
        self.devices = Devices.find(self.spec, self.plan)
        self._variables, self.notes = environment(manifest, self.job)
        self._manifest, self._placed, self._verbose, self._starter = manifest, placed, verbose, starter
        self.token = secrets.token_urlsafe(32)
        self._addresses: dict[str, int] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(only_run_in(self.home))
            with usable("--output", self.store.location):
                self.start = begin(self.store, self._manifest, self._placed)
            if self.start.edited:
                self.notes = [*self.notes, f"it goes on with other values of {', '.join(self.start.edited)}."]
            phase = Phase.SUCCEEDED if self.start.finished else Phase.PENDING
            self.status = JobStatus(phase=phase, attempt=self.start.attempt, output_uri=self.store.location)
            self._scratch = Path(stack.enter_context(_scratch_folder(self.start.uid)))
            self._directory = stack.enter_context(working_directory(self._manifest, self.job, self._scratch))
            (self._scratch / "spec.json").write_text(json.dumps(self.spec.as_written()))
            self._files = StatusFiles(self.home, self.job, self.start.uid)
            self.status.choice = self._files.earlier_choice
            self._follow_choice()
            stack.callback(self.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def over(self) -> bool:
        settled = self.status.finished or self.status.phase is Phase.SUSPENDED
        return settled and all(worker.state.ended_at is not None for worker in self.workers.values())

    def tick(self) -> None:
        states = [worker.observe() for worker in self.workers.values()]
        decision = decide(self.spec, self.plan, self.status, states, time.time(), retry_seconds=_RETRY_SECONDS)
        if decision.status != self.status:
            self._files.write(self.status, decision.status)
        self.status = decision.status
        self._follow_choice()
        for unwanted in self.workers.keys() - decision.workers:
            if self.workers[unwanted].state.ended_at is None:
                self.workers[unwanted].stop()
            else:
                shutil.rmtree(self.workers.pop(unwanted).assignment.scratch, ignore_errors=True)
        for wanted in sorted(decision.workers - self.workers.keys()):
            self.workers[wanted] = self._start(wanted)

    def suspend(self) -> None:
        """The workers checkpoint and stop."""
        self.spec = self.spec.model_copy(update={"suspend": True})

    def kill(self) -> None:
        for worker in self.workers.values():
            worker.kill()

    def _follow_choice(self) -> None:
        if self.plan.provisional and self.status.choice:
            self.spec = with_choice(self.spec, self.status.choice)
            self.plan = make_plan(self.spec)
            self.devices = Devices.find(self.spec, self.plan)

    def _start(self, worker: WorkerId) -> LocalWorker:
        assignment = self._assign(worker)
        variables = {
            "OMP_NUM_THREADS": str(self.devices.threads),
            **os.environ,
            **self._variables,
            "CUDA_VISIBLE_DEVICES": ",".join(self.devices.gpus_of(worker)),
            protocol.ASSIGNMENT_VARIABLE: assignment.model_dump_json(),
            protocol.TOKEN_VARIABLE: self.token,
        }
        if worker.role == "trainer" and worker.number == 0:
            self.live_folder = live_folder(assignment)
        self.logs.mkdir(exist_ok=True)
        log = self.logs / f"{worker.role}-{worker.number}.log"
        with nullcontext() if self._verbose else log.open("ab") as file:
            return LocalWorker(worker, assignment, self._starter(variables, self._directory, file), self.token)

    def _assign(self, worker: WorkerId) -> Assignment:
        name = "-".join(map(str, worker))
        (self._scratch / name).mkdir()
        trainer = f"attempt {self.status.attempt}"
        return Assignment(
            role=worker.role,
            job_name=self.job.name,
            job_uid=self.start.uid,
            spec_file=str(self._scratch / "spec.json"),
            index=worker.number,
            attempt=worker.attempt,
            accelerator="cuda" if self.devices.gpus else "cpu",
            output=self.store.location,
            job_outputs=self._placed.job_outputs,
            scratch=str(self._scratch / name),
            outcome_file=str(self._scratch / f"{name}.json"),
            grace_seconds=_GRACE_SECONDS[worker.role],
            choice=self.status.choice,
            micro_batch_tokens=self.status.micro_batch_tokens,
            host=LOOPBACK,
            advertised_host=LOOPBACK,
            # A server's replacement takes its port, since the trainer was told the addresses at its start.
            port=self._port(name if worker.role == "trainer" else f"server {worker.number}"),
            weights_port=self._port(f"weights of {trainer}"),
            rendezvous=f"{LOOPBACK}:{self._port(f'rendezvous of {trainer}')}",
            servers=[f"{LOOPBACK}:{self._port(f'server {n}')}" for n in range(self.plan.most_generation_replicas)],
        )

    def _port(self, purpose: str) -> int:
        while purpose not in self._addresses:
            with socket.create_server((LOOPBACK, 0)) as probe:
                port = probe.getsockname()[1]
            if port not in self._addresses.values():
                self._addresses[purpose] = port
                if sys.platform == "linux":
                    self._stack.enter_context(_reserved(port))
        return self._addresses[purpose]


def _reserved(port: int) -> socket.socket:
    """Its worker listens seconds or hours from now. Until then Linux gives it to nobody who asks for any port."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, port))
    return holder


def _scratch_folder(uid: str) -> tempfile.TemporaryDirectory[str]:
    prefix = f"rljob-{uid[:8]}-"
    for left_by_a_killed_run in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)
