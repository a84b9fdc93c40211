"""A process that runs episodes: it calls the servers, decodes what they sample and has it scored."""

import asyncio
import time
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.records import Sample
from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.http import client_session
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.episode import Rules, Task
from rljob_worker.rollouts.fleet.bookings import Bookings, Turn
from rljob_worker.rollouts.fleet.generator import FleetGenerator
from rljob_worker.rollouts.load import Timing
from rljob_worker.rollouts.playing import create_episodes
from rljob_worker.rollouts.processes.child import Parent, Setup
from rljob_worker.runtime.channel import Channel
from rljob_worker.runtime.pinned_code import Sources, pin


@dataclass(frozen=True)
class EpisodeSetup(Setup):
    rewards: list[RewardSpec]  # with this process's part of their concurrency
    folder: Path
    rules: Rules
    total_steps: int
    code: Sources


@dataclass(frozen=True)
class Run:
    turn: Turn
    task: Task


@dataclass(frozen=True)
class Finished:
    turn: Turn
    samples: tuple[Sample, ...]
    timing: Timing


async def run_episodes(setup: EpisodeSetup, parent: Parent, siblings: list[Channel]) -> None:
    pin(setup.code)
    async with AsyncExitStack() as stack:
        rewards = RuleRewards(setup.rewards, setup.folder, setup.total_steps, warn=parent.warn)
        episodes = create_episodes(setup.spec.agent, setup.rules, stack.enter_context(closing(rewards)), parent.warn)
        stack.push_async_callback(episodes.close)
        session = await stack.enter_async_context(client_session(setup.spec.generation.timeout_seconds))
        fleet = FleetGenerator(bookings := Bookings(*siblings), session)
        backlog = 0

        async def generate(turn: Turn, timing: Timing, requests: list[Request]) -> list[Completion]:
            nonlocal backlog
            began, backlog = time.monotonic(), backlog + len(requests)
            try:
                completions = await fleet.generate(turn, requests)
            finally:
                backlog -= len(requests)
            timing.add_call(began, time.monotonic(), max((len(each.token_ids) for each in completions), default=0))
            return completions

        async def play(run: Run) -> None:
            timing = Timing(time.monotonic())
            samples = await episodes.run(run.task, partial(generate, run.turn, timing))
            timing.longest_sample = max((sample.length for sample in samples), default=0)
            timing.fastest_token_seconds = fleet.fastest_token_seconds
            parent.send(Finished(run.turn, samples, timing))

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(bookings.run())
            tasks.create_task(parent.report(lambda: {"resent_requests": fleet.resent, "backlog": backlog}))
            await episodes.start()
            while True:
                tasks.create_task(play(await parent.receive()))
