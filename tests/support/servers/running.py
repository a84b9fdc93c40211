"""Generation servers as processes on loopback, and the trainer's side of the fleet on a thread."""

import asyncio
import itertools
import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
import urllib.request
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import torch

import rljob_worker.generation.builtin_rank  # noqa: F401  (every forked server would import it again)
from rljob_api.protocol import READ_TOKEN_VARIABLE, TOKEN_VARIABLE, Assignment
from rljob_api.validation import parse_job
from rljob_worker.generation.http import client_session, listening
from rljob_worker.generation.server import run_server
from rljob_worker.modeling.loading import named_weights
from rljob_worker.rollouts.fleet.bookings import Bookings, Turn, answer_bookings
from rljob_worker.rollouts.fleet.dispatch import Dispatcher
from rljob_worker.rollouts.fleet.generator import FleetGenerator
from rljob_worker.rollouts.fleet.members import Members
from rljob_worker.runtime.channel import Channel, Link
from rljob_worker.runtime.logs import Redactor, set_up_logging
from rljob_worker.runtime.machine import die_with_parent
from rljob_worker.weights.publishing import spool
from rljob_worker.weights.release import Parcel, Release
from rljob_worker.weights.staging import Staging, Version
from tests.support.cluster.processes import free_ports
from tests.support.cluster.waiting import wait_for
from tests.support.tiny import plain_model

TOKENS = {TOKEN_VARIABLE: "the-jobs-token", READ_TOKEN_VARIABLE: "the-read-token"}
DEADLINE = 800


def server_spec(allocation="hf.d1+d1", **fields):
    spec = {
        "algorithm": {"name": "grpo"},
        "allocation": allocation,
        "models": {"actor": {"path": "a-server/never-reads-this"}},
        "rewards": [{"type": "math"}],
        "data": {"train": [{"path": "nor-this.jsonl"}]},
    }
    return parse_job({"metadata": {"name": "job"}, "spec": spec | fields}).spec


def listed(completion):
    names = ("token_ids", "logprobs", "versions", "experts")
    return replace(completion, **{name: list(getattr(completion, name)) for name in names})


class Server:
    """It and its backend are one process group. If it raised, `failure()` gives the exception."""

    def __init__(self, spec, folder, port=None, output="unused"):
        self.port = port or free_ports(1)[0]
        self.address = f"127.0.0.1:{self.port}"
        self.scratch = Path(tempfile.mkdtemp(dir=folder))
        assignment = Assignment(
            role="generation",
            job_name="job",
            job_uid="uid",
            spec_file="unused",
            output=str(output),
            scratch=str(self.scratch),
            outcome_file="unused",
            port=self.port,
        )
        context = multiprocessing.get_context("fork")
        self._failures, failures = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(assignment, spec, failures))
        self.process.start()
        wait_for(self._is_up, "the server's health route", 120)

    def get(self, *arguments, **named):
        return self.ask(*arguments, **named).decode()

    def ask(self, route, token=TOKENS[TOKEN_VARIABLE], body=None, headers=None):
        headers = {"Authorization": f"Bearer {token}", **(headers or {})}
        with urllib.request.urlopen(urllib.request.Request(f"http://{self.address}{route}", body, headers)) as response:
            return response.read()

    def metric(self, name):
        lines = self.get("/metrics").splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"rljob_generation_{name} "))

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def failure(self):
        assert self._failures.poll(DEADLINE), "the server did not fail"
        return self._failures.recv()

    def close(self):
        self.signal(signal.SIGKILL)
        self.process.join()

    def _is_up(self):
        with suppress(OSError):
            return self.get("/healthz")
        return None


def _serve(assignment, spec, failures):
    os.setpgid(0, 0)
    die_with_parent(os.getppid(), signal.SIGTERM)
    os.environ.update(TOKENS, GLOO_SOCKET_IFNAME="lo")
    set_up_logging("job", f"server {assignment.port}", Redactor())
    try:
        run_server(assignment, spec)
    except Exception as error:
        traceback.print_exc()
        failures.send(error)


class Fleet:
    """What rank 0's child processes run, with saved models in place of a trainer."""

    def __init__(self, addresses, folder, timeout=20):
        os.environ.update(TOKENS)
        self.staging = Staging(tempfile.mkdtemp(dir=folder))
        self.warnings = []
        self._published, self._age_ranks = None, itertools.count()
        self._loop, self._stack = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._submit(self._open(addresses, timeout)).result()

    def spool(self, model, step, attempt=0, weights=None):
        version = Version(attempt, step)
        folder = self.staging.begin(str(version), keep=[str(self._published)])
        self._published = version
        inventory = spool(weights or named_weights(plain_model(model)), model, folder, torch.float32)
        return Release(version=version, whole=Parcel(kind="whole", version=version, inventory=inventory))

    def publish(self, release):
        self._loop.call_soon_threadsafe(self.members.publish, release)

    def new_turn(self):
        return Turn(next(self._age_ranks), Version(0, 0))

    def start(self, requests, turn=None):
        """A future of their completions, with lists for their arrays."""

        async def generate(turn):
            completions = await self.generator.generate(turn, requests)
            return list(map(listed, completions))

        return self._submit(generate(turn or self.new_turn()))

    def generate(self, requests, turn=None):
        return self.start(requests, turn).result(DEADLINE)

    def close(self):
        self._submit(self._close()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _open(self, addresses, timeout):
        (port,) = free_ports(1)
        self.address = f"127.0.0.1:{port}"
        await self._stack.enter_async_context(listening([self.staging.route()], "127.0.0.1", port))
        session = await self._stack.enter_async_context(client_session(timeout))
        self.members = Members(addresses, self.address, session, self.warnings.append)
        ours, theirs = (self._stack.enter_context(closing(Channel(link))) for link in Link.pair())
        dispatcher = self.dispatcher = Dispatcher(self.members)
        bookings = Bookings(ours)
        self.generator = FleetGenerator(bookings, session)
        work = self.members.run(), dispatcher.run(), answer_bookings(theirs, dispatcher, self.members), bookings.run()
        self._running = list(map(asyncio.create_task, work))

    async def _close(self):
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._stack.aclose()
