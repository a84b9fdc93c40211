"""How a run's curves get into its history."""

import asyncio
import json
from statistics import fmean
from urllib.parse import parse_qs, urlsplit

from rljob_api.protocol import HISTORY_ROUTE, Report
from rljob_operator.controller.keeper import HistoryKeeper
from rljob_operator.jobs.history import History
from tests.operator.jobs.test_history import JOB


class Run:
    """A trainer's log and a ConfigMap's place, for the cases that a real job is too slow to reach."""

    def __init__(self):
        self.lines, self.writes, self.now, self.refusing = [], [], 0, False
        self.new_operator()

    def new_operator(self):
        async def read(namespace, name):
            return self.writes[-1] if self.writes else None

        async def write(config_map):
            if self.refusing:
                raise OSError("the API server is away")
            self.writes.append(config_map)

        self.keeper = HistoryKeeper(read, write, lambda: self.now)

    async def train(self, first, last, attempt=0, checkpoint=None):
        self.lines = self.lines[: first - 1] + [{"step": n, "reward": attempt + 1} for n in range(first, last + 1)]
        report = Report(attempt=attempt, step=last, total_steps=5000, checkpoint_step=checkpoint)
        await self.keeper.follow(JOB, report, self.fetch)

    async def fetch(self, route):
        if not route.startswith(HISTORY_ROUTE):
            return json.dumps(self.lines[-1:]).encode()
        after = int(parse_qs(urlsplit(route).query)["after"][0])
        return json.dumps([line for line in self.lines if line["step"] > after][:1000]).encode()

    @property
    def saved(self):
        return History.from_config_map(self.writes[-1])


def test_a_restart_replaces_abandoned_steps_also_inside_a_merged_point_and_under_a_new_operator():
    run = Run()
    asyncio.run(run.train(1, 3000, checkpoint=2502))
    run.new_operator()
    asyncio.run(run.train(2503, 5000, attempt=1, checkpoint=4000))
    curves = run.saved.curves.as_json()
    rewards = [line["reward"] for line in run.lines]
    assert curves["series"]["reward"]["mean"] == [fmean(rewards[step - 8 : step]) for step in range(8, 5001, 8)]
    marks = [(mark["kind"], mark["step"]) for mark in run.saved.marks]
    assert marks == [("checkpoint", 2502), ("restart", 3000), ("checkpoint", 4000)]


def test_writes_are_spaced_out_and_a_refused_one_is_made_up_for():
    async def scenario():
        for step in range(1, 50):
            run.now += 1
            await run.train(step, step)
        assert len(run.writes) == 10
        run.now, run.refusing = 100, True
        await run.train(50, 50)
        run.refusing = False
        await run.keeper.release(JOB["metadata"]["uid"])

    run = Run()
    asyncio.run(scenario())
    assert run.saved.curves.steps == list(range(1, 51))
