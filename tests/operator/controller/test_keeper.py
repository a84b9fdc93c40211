"""How a run's curves get into its history."""

import asyncio
import json
from statistics import fmean
from urllib.parse import parse_qs, urlsplit

from rljob_api.protocol import HISTORY_ROUTE, Report
from rljob_operator.controller.keeper import HistoryKeeper
from rljob_operator.jobs.history import History
from rljob_operator.jobs.recent import add_recent, recent_name
from tests.operator.jobs.test_history import JOB


class Run:
    """A trainer's log and a ConfigMap's place, for the cases that a real job is too slow to reach."""

    def __init__(self):
        self.recent = {}
        self.lines, self.writes, self.now, self.refusing = [], [], 0, False
        self.new_operator()

    def new_operator(self):
        async def read(namespace, name):
            return self.writes[-1] if self.writes and namespace != "others" else None

        async def write(config_map):
            if self.refusing:
                raise OSError("the API server is away")
            if config_map["metadata"]["name"] == recent_name(JOB):
                self.recent = config_map
            elif config_map["metadata"]["namespace"] != "others":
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

    @property
    def shown(self):
        add_recent(history := self.saved, self.recent)
        return history.curves.values("reward")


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


async def among_a_thousand(run):
    for number in range(1000):
        job = {"metadata": {"namespace": "others", "name": "other", "uid": str(number)}}
        await run.keeper.follow(job, Report(total_steps=1), run.fetch)


def test_among_many_jobs_the_curves_keep_up_between_saves_and_never_show_an_abandoned_step():
    async def scenario():
        await among_a_thousand(run)
        for last in range(12, 49, 12):
            run.now += 12
            await run.train(last - 11, last, checkpoint=10)
            assert run.shown == [1] * last
        assert len(run.writes) == 1
        run.now += 12
        await run.train(11, 11, attempt=1, checkpoint=10)
        assert run.shown == [1] * 10 + [2]

    run = Run()
    asyncio.run(scenario())


def test_lines_too_many_to_be_written_apart_leave_no_gap_and_come_with_the_next_save():
    async def scenario():
        await among_a_thousand(run)
        for first, last in (1, 1), (2, 4000), (4001, 4001):
            run.now += 6
            await run.train(first, last)
        add_recent(history := run.saved, run.recent)
        assert 1 < sum(history.curves.as_json()["series"]["reward"]["count"]) == history.curves.last_step < 4000
        run.now += 200
        await run.train(4002, 4002)
        assert run.saved.curves.last_step == 4002

    run = Run()
    asyncio.run(scenario())
