"""Whole jobs on the GPU, in its default bfloat16."""

import signal

import pytest

from tests.algorithms.test_learning import TASKS
from tests.algorithms.toy import toy_spec, weights_in
from tests.engines.cases import assert_close
from tests.support.jobs import run_job, start_job
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.gpu

HOLD = """
import os, time

def hold(step):
    while step == 5 and os.path.exists("hold"):
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("actor"), chat=False)


def gpu_spec(folder, actor, name, **fields):
    spec = toy_spec(folder, actor, name, accelerator="nvidia.com/gpu", **{"rate": 2e-2} | fields)
    return spec | {"evaluation": {"samplesPerPrompt": 32}} if "rewards" in spec else spec


def assert_it_learned_on_the_fast_path(result, name):
    first, *steps = result.metrics
    assert [warning for warning in result.status.warnings if "fast form" in warning] == []
    assert TASKS[name][1](first, steps[-1])
    assert steps[-1]["memory/peak_device_bytes"] > 0 and 0 < steps[0]["mfu"] < 1
    if name in ("grpo", "ppo"):
        assert max(line["logprob_mismatch"] for line in steps if line["updates"]) < 0.05


@pytest.mark.parametrize("name", TASKS)
def test_it_learns(name, tmp_path, actor):
    assert_it_learned_on_the_fast_path(run_job(gpu_spec(tmp_path, actor, name, steps=TASKS[name][0]), tmp_path), name)


def test_adapters_learn_beside_their_base_as_the_reference(tmp_path, actor):
    spec = gpu_spec(tmp_path, actor, "dpo", steps=8)
    spec["models"]["actor"]["lora"] = {"rank": 8}
    assert_it_learned_on_the_fast_path(run_job(spec, tmp_path), "dpo")


def test_a_killed_job_resumes_to_the_unbroken_ones_weights(tmp_path, actor):
    spec = gpu_spec(
        tmp_path, actor, "sft", code=HOLD, steps=20, rate=1e-3, checkpoint={"everySteps": 3}, backoffLimit=1
    )
    spec |= {"hooks": {"beforeStep": "toy:hold"}}
    unbroken = run_job(spec, tmp_path, "unbroken")
    (tmp_path / "hold").touch()
    with start_job(spec, tmp_path, "broken") as job:
        job.until(lambda: any(job.home.glob("checkpoints/*/checkpoint.json")), "a checkpoint")
        job.worker().process.send_signal(signal.SIGKILL)
        (tmp_path / "hold").unlink()
        broken = job.finish()

    assert broken.status.attempt == 1 and "resumed from" in broken.log
    assert [line["step"] for line in broken.metrics] == list(range(21))
    start, expected, actual = (weights_in(path) for path in (actor, unbroken.folder / "model", broken.folder / "model"))
    # A GPU adds some gradients up in no fixed order.
    for name, weight in start.items():
        assert_close(actual[name] - weight, expected[name] - weight, 2e-2, name)
