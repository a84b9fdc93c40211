"""Every number that a page is given equals a plain computation on metrics.jsonl, from a folder and from a cluster."""

import asyncio
import base64
import fcntl
import gzip
import json
import random
from statistics import fmean

import pytest

from rljob.folders import FolderSource
from rljob_api.protocol import Report
from rljob_operator.dashboard.routes import ROUTES, Call
from rljob_operator.dashboard.step_time import step_time
from rljob_operator.jobs.history import History
from tests.operator.controller.test_keeper import Run
from tests.operator.dashboard.servers import write_folder
from tests.operator.jobs.test_history import JOB

PARTS = {
    "time/rollouts": "Waiting for rollouts",
    "time/actor_train": "Actor update",
    "time/publish": "Publishing weights",
}
LENGTHS = (1, 2, 19, 21, 300, 1023, 2047, 5000)
RUNS = [
    *enumerate(LENGTHS),
    *(pytest.param(seed, length, marks=pytest.mark.slow) for seed, length in enumerate((*LENGTHS, 50_000) * 5, 100)),
]


def random_lines(draw, first, last):
    """With spikes, steps that made no update, values that are null, and a metric that ends for good."""
    lines = [{"step": 0, "eval/reward": draw.random(), "time/publish": 50}] if first == 1 else []
    ends_at, idle = draw.randint(first, last), draw.random()
    for step in range(first, last + 1):
        times = {name: draw.uniform(0.1, 9) for name in PARTS if name != "time/actor_train" or draw.random() > idle}
        line = {"step": step, "reward": draw.gauss(0, 1), **times, "step_seconds": sum(times.values()) + draw.random()}
        line["entropy"] = draw.choices([draw.random(), None, draw.uniform(-1e4, 1e4)], [90, 9, 1])[0]
        line |= {"reward/judge": draw.random()} if step < ends_at else {}
        lines.append(line | ({"eval/reward": draw.random()} if step % 50 == 0 else {}))
    return lines


def check(lines, history, time):
    curves, expected = history["curves"], {}
    for name in {name for line in lines for name in line} - {"step"}:
        if own := {line["step"]: line[name] for line in lines if line.get(name) is not None}:
            values = list(own.values())
            expected[name] = {"step": max(own), "last": values[-1], "low": min(values), "high": max(values)}
            spans = zip([-1, *curves["steps"]], curves["steps"], strict=False)
            points = [[own[step] for step in range(after + 1, last + 1) if step in own] for after, last in spans]
            # A point is for drawing, and has five digits of its largest value.
            near = [pytest.approx(fmean(each), abs=2e-4 * max(map(abs, each))) if each else None for each in points]
            assert curves["series"][name]["mean"] == near, name
    assert curves["figures"] == expected
    recent = [line for line in lines if line["step"]][-20:]
    means = {label: fmean(line.get(name, 0) for line in recent) for name, label in PARTS.items()}
    total = fmean(line["step_seconds"] for line in recent)
    parts = {label: mean for label, mean in means.items() if mean} | {"Other": total - sum(means.values())}
    assert {part["label"]: part["seconds"] for part in time["parts"]} == pytest.approx(parts)
    assert (time["seconds"], time["steps"]) == (pytest.approx(total), len(recent))
    return total


@pytest.mark.parametrize(("seed", "length"), RUNS)
def test_a_folder_that_grows_while_it_is_read(seed, length, tmp_path):
    draw, source = random.Random(seed), FolderSource([tmp_path])
    lines, address = random_lines(draw, 1, length), {"namespace": tmp_path.name, "name": "run"}
    page = next(answer for (_, route), answer in ROUTES.items() if route.endswith("}") and "logs" not in route)
    cut, progress = draw.randint(0, length), {"step": 0, "totalSteps": length + 7, "metrics": {"reward": 99}}
    folder = write_folder(tmp_path / "run", lines[:cut], phase="Running", reason="Training", progress=progress)
    with (folder / ".lock").open("w") as lock, (folder / "metrics.jsonl").open("a") as file:
        fcntl.flock(lock, fcntl.LOCK_EX)
        page(Call(source, address))
        print(*map(json.dumps, lines[cut:]), '{"step": 1000000, "reward": 5}', sep="\n", end="", file=file, flush=True)
        job, (listed,) = page(Call(source, address)), ROUTES["GET", "/api/jobs"](Call(source, {}))["jobs"]
    left = pytest.approx(7 * check(lines, job["history"], job["stepTime"]))
    for shown in (job, listed):
        assert (shown["step"], shown["reward"], shown["secondsLeft"]) == (length, lines[-1]["reward"], left)


@pytest.mark.parametrize(("seed", "length"), RUNS)
def test_a_history_through_restarts_and_new_operators(seed, length):
    async def follow(attempt):
        report = Report(attempt=attempt, step=run.lines[-1]["step"], total_steps=10**6, checkpoint_step=checkpoint)
        for _ in range(1 + length // 10_000):
            await run.keeper.follow(JOB, report, run.fetch)
        await run.keeper.release(JOB["metadata"]["uid"])

    draw, run, checkpoint = random.Random(seed), Run(), 0
    for attempt, last in enumerate([*sorted(draw.randint(1, length) for _ in range(2)), length]):
        kept = [line for line in run.lines if line["step"] <= checkpoint and checkpoint]
        lines = kept + random_lines(draw, checkpoint + 1, last)
        for end in (draw.randint(len(kept) + 1, len(lines)), len(lines)):
            run.lines = lines[:end]
            asyncio.run(follow(attempt))
        checkpoint = draw.randint(checkpoint, last - 1)
    history = run.saved.view()
    total = check(run.lines, history, step_time(history["curves"], None, 0))
    assert history["glance"]["stepSeconds"] == pytest.approx(total)


def as_released(lines):
    """The ConfigMap that release 0.1.0 wrote: points, and nothing about the steps themselves."""
    history = History()
    history.curves.extend(lines)
    curves = {key: history.curves.as_json()[key] for key in ("width", "steps", "series")}
    content = {"curves": curves, "marks": [], "samples": {}, "attempt": 0, "checkpointStep": 0}
    return {"binaryData": {"history.json.gz": base64.b64encode(gzip.compress(json.dumps(content).encode())).decode()}}


def test_a_released_history_gives_only_the_figures_that_it_holds_until_it_is_read_again():
    lines = [{"step": step, "entropy": 1000 if step == 7 else step % 5} for step in range(1, 3001)]
    short, merged = (History.from_config_map(as_released(each)).view()["curves"] for each in (lines[:9], lines))
    assert short["figures"] == {"entropy": {"step": 9, "last": 4, "low": 0, "high": 1000}}
    assert (merged["steps"][-1], merged["figures"]) == (3000, {})
    run = Run()
    run.lines, run.writes = lines, [as_released(lines)]
    asyncio.run(run.keeper.follow(JOB, Report(step=3000, total_steps=4000), run.fetch))
    assert run.saved.view()["curves"]["figures"] == {"entropy": {"step": 3000, "last": 0, "low": 0, "high": 1000}}
