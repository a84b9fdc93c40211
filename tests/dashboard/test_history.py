"""What is kept of a run, and how it gets there."""

import asyncio
import base64
import gzip
import json
import random
from itertools import pairwise
from statistics import fmean
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rljob_api.protocol import HISTORY_ROUTE, Report
from rljob_operator.dashboard.curves import MAX_METRICS, Curves
from rljob_operator.dashboard.history import MAX_POINTS, MAX_SAMPLE_STEPS, History
from rljob_operator.dashboard.keeper import HistoryKeeper
from rljob_operator.dashboard.step_time import step_time
from rljob_operator.dashboard.summary import plan_of, summarize
from tests.support.manifests import grpo_with

JOB = {"metadata": {"namespace": "team", "name": "job", "uid": "0123456789"}}


@settings(max_examples=40)
@given(st.lists(st.none() | st.floats(1, 100), min_size=1, max_size=200), st.integers(1, 50))
def test_each_point_has_the_mean_and_extremes_of_its_steps_however_they_arrive(values, chunk):
    lines, curves = [{"step": step, "loss": value} for step, value in enumerate(values)], Curves(16)
    for start in range(0, len(lines), chunk):
        curves = Curves.from_json(json.loads(json.dumps(curves.as_json())), 16)
        curves.extend(lines[max(start - 3, 0) : start + chunk])
    kept = curves.as_json()
    assert len(kept["steps"]) <= 16
    assert (kept["steps"][0], kept["steps"][-1]) == (0, len(values) - 1)
    for point, (after, step) in enumerate(zip([-1, *kept["steps"]], kept["steps"], strict=False)):
        own = [value for value in values[after + 1 : step + 1] if value is not None]
        found = [kept["series"]["loss"][key][point] if kept["series"] else None for key in ("mean", "low", "high")]
        assert found == (pytest.approx([fmean(own), min(own), max(own)], rel=2e-3) if own else [None] * 3)


def test_what_is_not_a_number_is_passed_over():
    curves = Curves(16)
    curves.extend([7, {"step": "1"}, {"step": 1, "a": "text", "b": True, "c": 1e300, "d": float("nan"), "e": 2}, {}])
    assert curves.as_json()["series"] == {"e": {"count": [1], "mean": [2]}}


def test_the_worst_history_fits_a_config_map():
    history, draw = History(), random.Random(0)
    names = ["reward", "loss", "kl", "grad_norm", *(f"metric/{number}" for number in range(2 * MAX_METRICS))]
    history.curves.extend(
        {"step": step, **{name: draw.uniform(-1, 1) * 10 ** draw.randint(-30, 30) for name in names}}
        for step in range(1, MAX_POINTS - 1)
    )
    for step in range(1, 400):
        history.mark("checkpoint", step, "Checkpoint")
    for step in range(1, 6):
        texts = [base64.b85encode(draw.randbytes(20_000)).decode() for _ in range(64)]
        history.add_samples([{"step": step, "completion": text} for text in texts])
    config_map = history.as_config_map(JOB)
    assert len(json.dumps(config_map)) < 1 << 20
    assert History.from_config_map(config_map).samples[5][0]["completion"].endswith(texts[0][-100:])


def test_samples_are_kept_from_the_whole_run():
    history = History()
    for step in range(1, 1001):
        history.add_samples([{"step": step, "completion": "text"}])
    steps = sorted(history.samples)
    assert (len(steps), steps[0], steps[-1]) == (MAX_SAMPLE_STEPS, 1, 1000)
    assert max(after - before for before, after in pairwise(steps)) < 200


@pytest.mark.parametrize(
    "content", [b"junk", gzip.compress(b"[]"), gzip.compress(b" " * (64 << 20) + b"{}", 1)], ids=range(3)
)
def test_a_damaged_history_reads_as_empty(content):
    config_map = {"binaryData": {"history.json.gz": base64.b64encode(content).decode()}}
    assert History.from_config_map(config_map).curves.steps == []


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


@pytest.mark.parametrize(
    ("phase", "ready", "devices"),
    [("Pending", 0, (0, 12)), ("Running", 3, (10, 2)), ("Restarting", 4, (8, 4)), ("Suspended", 0, (0, 0))],
)
def test_devices_in_use_and_waited_for(phase, ready, devices):
    job = grpo_with("allocation=vllm.d4m2p1+d4m1p1", "metadata.namespace=team")
    status = {"phase": phase, "readyReplicas": ready, "progress": {"step": 10, "totalSteps": 30}}
    summary = summarize(job | {"status": status}, {"stepSeconds": 6})
    assert (summary["devices"]["inUse"], summary["devices"]["waitedFor"]) == devices
    assert summary["secondsLeft"] == (120 if phase == "Running" else None)


@pytest.mark.parametrize(
    ("allocation", "waited", "advice"),
    [
        ("vllm.d2m1p1+d1m1p1", 6, "should help: the trainer waits for rollouts for 60%"),
        ("vllm.d2m1p1+d1m1p1", 0.1, "would not help: the trainer waits for only 1% of a step. Fewer may do."),
        ("d1m1p1", 6, "With a decoupled allocation"),
    ],
)
def test_advice_on_generation_servers(allocation, waited, advice):
    curves = Curves(16)
    curves.extend([{"step": 1, "step_seconds": 10, "time/rollouts": waited, "time/actor_train": 3}])
    found = step_time(curves.as_json(), plan_of(grpo_with(f"allocation={allocation}")), max_staleness=1)
    assert advice in found["advice"]
    assert [part["seconds"] for part in found["parts"]] == pytest.approx([waited, 3, 7 - waited])
