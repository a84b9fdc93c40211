"""A child process of rank 0. It runs episodes against the fleet and serves weights while the trainer computes."""

import asyncio
import logging
import os
import signal
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_worker.core.records import Example, Sample
from rljob_worker.generation.base import Sampling
from rljob_worker.generation.http import client_session, listening
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.episode import Episodes
from rljob_worker.rollouts.fleet.generator import FleetGenerator
from rljob_worker.rollouts.fleet.members import Members, Release
from rljob_worker.rollouts.fleet.remote import join_address
from rljob_worker.runtime.channel import Channel
from rljob_worker.runtime.logs import Redactor, set_up_logging
from rljob_worker.runtime.pinned_code import Sources, pin, pinned
from rljob_worker.weights.staging import Staging

_log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.5


@dataclass(frozen=True)
class Setup:
    """The first message. After it come Runs and Releases; back go Finished, Status and a failure."""

    assignment: Assignment
    spec: RLJobSpec
    folder: Path
    tokenizer: Any
    total_steps: int
    code: Sources = field(default_factory=pinned)


@dataclass(frozen=True)
class Run:
    ticket: int
    example: Example
    samples_per_prompt: int
    sampling: Sampling


@dataclass(frozen=True)
class Finished:
    ticket: int
    samples: tuple[Sample, ...]


@dataclass(frozen=True)
class Status:
    servers: int = 0
    resent_requests: int = 0  # this and the next count from the start
    weight_bytes_sent: int = 0
    warnings: tuple[str, ...] = ()


def main() -> None:
    # It ends when the trainer closes the connection. After a stop request the trainer still has a checkpoint to write.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    asyncio.run(_run(Channel(connection)))


async def _run(channel: Channel) -> None:
    try:
        await _serve(await channel.receive(), channel)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, UserError):
            channel.send(error)
        elif not isinstance(error, EOFError):
            _log.error("unexpected error", exc_info=error)
            channel.send(RuntimeError(f"rollouts failed: {error!r}"))
    channel.close()


async def _serve(setup: Setup, channel: Channel) -> None:
    assignment, generation = setup.assignment, setup.spec.generation
    pin(setup.code)
    set_up_logging(assignment.job_name, "rollouts", Redactor(setup.spec))
    async with AsyncExitStack() as stack:
        staging, address = Staging(assignment.scratch), None
        if generation.weight_sync == "http":
            await stack.enter_async_context(listening([staging.route()], assignment.host, assignment.weights_port))
            address = join_address(assignment.advertised_host, assignment.weights_port)
        session = await stack.enter_async_context(client_session(generation.timeout_seconds))
        warnings: list[str] = []
        members = Members(assignment.servers, address, session, warnings.append)
        generator = FleetGenerator(members)
        rewards = RuleRewards(setup.spec.rewards, setup.folder, setup.total_steps, warn=warnings.append)
        stack.callback(rewards.close)
        episodes = Episodes(generator, rewards, setup.tokenizer, setup.spec.seed)

        def send_status() -> None:
            channel.send(Status(len(members.started()), generator.resent, staging.bytes_sent, tuple(warnings)))
            warnings.clear()

        async def report() -> None:
            while True:
                send_status()
                await asyncio.sleep(_STATUS_SECONDS)

        async def play(run: Run) -> None:
            group = await episodes.run(run.example, run.samples_per_prompt, run.sampling)
            if warnings:  # this may be the job's last episode
                send_status()
            channel.send(Finished(run.ticket, group.samples))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(generator.run())
            tasks.create_task(report())
            while True:
                message = await channel.receive()
                if isinstance(message, Release):
                    members.publish(message)
                else:
                    tasks.create_task(play(message))
