"""SIGKILL at any moment changes nothing about the result."""

import random
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.support.cluster.waiting import wait_for
from tests.support.jobs import run_job, start_job
from tests.support.runs.specs import (
    GRPO,
    PPO,
    SFT,
    TWO_PODS,
    assert_no_process_left,
    assert_same_run,
    checkpoints_of,
    release,
)

slow = pytest.mark.slow
EVALUATED = {
    "data": {"train": [{"path": "rows.jsonl"}], "eval": [{"path": "rows.jsonl", "limit": 2}]},
    "evaluation": {"everySteps": 4},
}


@pytest.mark.parametrize(
    ("spec", "kills"),
    [
        pytest.param(SFT, 3, id="sft"),
        pytest.param(GRPO, 2, id="grpo"),
        pytest.param(PPO, 2, id="ppo"),
        pytest.param(SFT | TWO_PODS | EVALUATED, 17, id="sft-long", marks=slow),
        pytest.param(GRPO | EVALUATED | {"replay": {"keepSteps": 2}}, 17, id="grpo-long", marks=slow),
        pytest.param(PPO | {"allocation": "d2"}, 16, id="ppo-long", marks=slow),
    ],
)
def test_a_job_killed_again_and_again_ends_like_an_unbroken_one(folder, spec, kills):
    spec = spec | {"steps": 3 * kills + 1, "checkpoint": {"everySteps": 1 if kills > 3 else 2}}
    unbroken = run_job(spec, folder, "unbroken")
    dice, output, seen = random.Random(f"{spec['algorithm']['name']} {kills}"), folder / "output", Counter()
    for kill in range(kills):
        last_allowed = 3 * (kill + 1)
        (folder / "hold").write_text(str(last_allowed + 1))
        with start_job(spec, folder) as job:
            job.tick()
            supervisor = psutil.Process(job.worker().process.pid)
            if kill % 2:
                wait_for_a_checkpoint_write(output, job.start.attempt, last_allowed)
            else:
                job.until_step(last_allowed - dice.randint(1, 2))
                time.sleep(dice.uniform(0, 0.1))
            # The supervisor, the launcher, a rank, or all of them at once.
            launcher = supervisor.children()[0]
            family = [supervisor, launcher, *launcher.children()]
            for victim in dice.choice([family, *([member] for member in family)]):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            assert job.finish(check=False).status.reason == "BackoffLimitExceeded"
        assert_no_process_left(folder)
        seen["in a checkpoint write" if unfinished(output, job.start.attempt) else "elsewhere"] += 1
    release(folder)

    result = run_job(spec, folder)

    print(f"{kills} kills: {dict(seen)}")
    assert_same_run(result, unbroken)
    assert "resumed from" in result.log
    assert len(checkpoints_of(output)) == 2
    assert not [*output.rglob("*.partial"), *output.glob(".staging*")]


def unfinished(output, attempt):
    return [each for each in output.glob(f"checkpoints/*-attempt-{attempt}") if not (each / "checkpoint.json").exists()]


def step_of(checkpoint):
    return int(checkpoint.name.split("-")[1])


def wait_for_a_checkpoint_write(output, attempt, last_allowed):
    def is_writing_or_past_it():
        committed = output.glob(f"checkpoints/*-attempt-{attempt}/checkpoint.json")
        late = [each for each in unfinished(output, attempt) if step_of(each) >= last_allowed - 2]
        return late or any(step_of(path.parent) >= last_allowed - 1 for path in committed)

    wait_for(is_writing_or_past_it, "a checkpoint", timeout=600, interval=0.002)


@slow
def test_a_job_killed_while_it_writes_its_model_finishes_without_training_again(folder):
    unbroken = run_job(SFT, folder, "unbroken")
    with start_job(SFT, folder) as job:
        job.tick()
        wait_for(lambda: [*job.home.glob(".staging*"), *job.home.glob("model")], "the export", 600, 0.001)
    assert_no_process_left(folder)

    assert_same_run(run_job(SFT, folder), unbroken)
    assert not list(job.home.glob(".staging*"))
