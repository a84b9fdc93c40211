"""Under `rljob run`: the allocation is chosen once, and a job that runs out of memory goes on."""

import json

import pytest
import torch

from tests.support.jobs import run_job, start_job, write_rows
from tests.support.runs.specs import GRPO, SFT, hold_before, release, weights_of

# From step 4 on, the allocator refuses every micro-batch of more than 60 tokens, on the first rank only.
TIGHT = """
import torch
from rljob_worker.engines.work import Work

def inputs(work, index, original=Work.inputs):
    pack = original(work, index)
    if pack.tokens.numel() > 60:
        torch.empty(1 << 60, dtype=torch.uint8)
    return pack

def before_step(step):
    if step == 4 and torch.distributed.get_rank() == 0:
        Work.inputs = inputs
"""


def test_the_choice_is_pinned_and_a_resumed_run_keeps_it(folder):
    spec = SFT | {"allocation": "auto", "devices": 2}
    with start_job(spec, folder) as job:
        hold_before(job, folder, 3)
        choice = job.status.choice
        assert (job.plan.trainer_devices, job.status.restarts, choice.first_attempt) == (2, 0, 1)
        job.suspend()
        release(folder)
        job.finish(check=False)
    # As if an earlier release had chosen otherwise.
    file = folder / "output/rljob.json"
    stored = json.loads(file.read_text())
    assert stored["status"]["choice"]["allocation"] == choice.allocation
    stored["status"]["choice"] |= {"allocation": "m2", "maxTokensPerMicroBatch": 333}
    file.write_text(json.dumps(stored))
    result = run_job(spec, folder)
    assert result.status.choice.allocation == "m2" and "A micro-batch has up to 333 tokens" in result.log
    assert [line["step"] for line in result.metrics] == [1, 2, 3, 4, 5, 6]
    assert (folder / "output/events.jsonl").read_text().count("AllocationChosen") == 1


@pytest.mark.slow
def test_servers_start_only_once_they_are_chosen(folder):
    spec = GRPO | {"allocation": "auto", "devices": 2, "algorithm": GRPO["algorithm"] | {"maxStaleness": 1}}
    with start_job(spec, folder) as job:
        job.until(lambda: job.status.choice)
        assert not job.status.servers
        assert job.finish().status.choice.allocation == "hf.d1m1p1+d1m1p1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "restarts"),
    [
        ({"allocation": "d2"}, False),
        ({"allocation": "m2"}, True),
        ({"allocation": "p2", "trainer": {"devicesPerPod": 1}}, True),
    ],
    ids=["d2", "m2", "p2 in two pods"],
)
def test_a_job_that_runs_out_of_memory_ends_as_if_it_had_not(folder, layout, restarts):
    (folder / "tight.py").write_text(TIGHT)
    write_rows(folder / "rows.jsonl", [{"prompt": f"say {n}", "completion": "ab" * (n % 4 + 1)} for n in range(14)])
    actor = {"path": "./tiny", "optimizer": {"learningRate": 1e-2, "epsilon": 1e-4}}
    spec = SFT | {"models": {"actor": actor}, "batchSize": 14, "backoffLimit": 0, "hooks": {}}
    unbroken = run_job(spec, folder, "unbroken")
    result = run_job(spec | layout | {"hooks": {"beforeStep": "tight:before_step"}}, folder)
    assert (result.status.restarts > 0, result.status.failures) == (restarts, 0)
    assert any("ran out of memory, so micro-batches now have up to" in each for each in result.status.warnings)
    losses = [[line["loss"] for line in each.metrics] for each in (result, unbroken)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    torch.testing.assert_close(weights_of(result.folder), weights_of(unbroken.folder), rtol=0, atol=1e-4)
