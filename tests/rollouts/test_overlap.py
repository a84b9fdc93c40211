"""What goes on while the trainer computes. Each part is made to wait for a later step, so order is tested, not time."""

import os
import threading
from pathlib import Path

import pytest

from rljob_api.errors import ManifestError
from rljob_api.plan import make_plan
from rljob_api.status import Phase
from rljob_worker.rollouts.processes.sizing import episode_processes, rewards_of_process
from rljob_worker.training import dealer
from rljob_worker.weights.transfer import StoredVersions
from tests.rollouts.jobs import grpo_spec, oldest_token_ages
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import read_rows, run_job, start_job, write_rows
from tests.support.servers.running import server_spec

CODE = """
import asyncio, pathlib, psutil

def begin(step):
    pathlib.Path(f"began-{step}").touch()

async def slow_on_held_out(completions, prompts, **_):
    awaited = pathlib.Path("began-0" if pathlib.Path("stuck").exists() else "began-2")
    while prompts[0].startswith("Held") and not awaited.exists():
        await asyncio.sleep(0.02)
    pathlib.Path(f"caller-{psutil.Process().parent().ppid()}").touch()
    return [len(set(text)) / (len(text) + 1) for text in completions]
"""


def overlapping_spec(folder, allocation="hf.d1+d1", staleness=1, **fields):
    (folder / "steps.py").write_text(CODE)
    reward = {"type": "python", "function": "steps:slow_on_held_out", "timeoutSeconds": 500, "concurrency": 200}
    fields |= {"rewards": [reward]}
    return grpo_spec(folder, allocation, staleness, hooks={"beforeStep": "steps:begin"}, **fields)


def with_evaluation(folder, **fields):
    held_out = write_rows(folder / "held.jsonl", [{"prompt": f"Held {number}:"} for number in range(70)])
    data = {"train": [{"path": "rows.jsonl"}], "eval": [{"path": held_out}]}
    return overlapping_spec(folder, data=data, evaluation={"everySteps": 2}, steps=5, **fields)


def test_training_goes_on_during_an_evaluation_which_still_has_its_own_steps_weights(tmp_path):
    result = run_job(with_evaluation(tmp_path, allocation="hf.d1+d2"), tmp_path)  # the first waits for step 2
    assert [(line["step"], "eval/reward" in line) for line in result.metrics] == [
        (step, step in (0, 2, 4, 5)) for step in range(6)
    ]
    for step in (0, 2, 4, 5):
        lines = read_rows(result.folder / f"evaluation/step-{step}.jsonl")
        assert [line["versions"] for line in lines] == [[step, step]] * 70
        assert result.metrics[step]["eval/reward"] == pytest.approx(sum(line["reward"] for line in lines) / 70)
    assert max(oldest_token_ages(result)) == 1


def test_a_stop_during_an_earlier_steps_evaluation_loses_no_step_and_says_what_it_gave_up(tmp_path):
    spec = with_evaluation(tmp_path)
    (tmp_path / "stuck").touch()
    with start_job(spec, tmp_path) as job:
        job.until((tmp_path / "began-2").exists)
        job.suspend()
        stopped = job.finish(check=False).status
    assert stopped.phase is Phase.SUSPENDED
    assert "The job stopped before the evaluation of step 0 ended." in stopped.warnings

    (tmp_path / "began-0").touch()
    lines = run_job(spec, tmp_path).metrics
    assert [(line["step"], "eval/reward" in line) for line in lines] == [(n, n in (2, 4, 5)) for n in range(1, 6)]


def test_a_version_is_uploaded_and_the_next_batch_is_dealt_while_a_step_trains(tmp_path, monkeypatch):
    def upload_after_the_next_step_began(stored, parcel, folder):
        if 0 < (step := int(parcel.partition("-")[2].partition(".")[0])) < 4:
            wait_for(Path(f"began-{step + 1}").exists, "the next step")
        put(stored, parcel, folder)

    def deal_and_note(*arguments):
        with open(f"dealt-{os.environ['RANK']}", "a") as file:
            file.write("m" if threading.current_thread() is threading.main_thread() else "a")
        return deal(*arguments)

    put, deal = StoredVersions.put, dealer.deal
    monkeypatch.setattr(StoredVersions, "put", upload_after_the_next_step_began)
    monkeypatch.setattr(dealer, "deal", deal_and_note)
    spec = overlapping_spec(tmp_path, "hf.d1+d2", generation={"weightSync": "storage"})
    spec["models"]["actor"]["optimizer"]["learningRate"] = 1e-9  # a new whole version would wait for the upload
    result = run_job(spec, tmp_path)
    assert [(tmp_path / f"dealt-{rank}").read_text() for rank in range(2)] == ["maaa"] * 2
    assert [line["staleness"] for line in result.metrics] == [
        max(
            age for age, sample in zip(oldest_token_ages(result), result.samples, strict=True) if sample["step"] == step
        )
        for step in range(1, 5)
    ]
    assert result.metrics[0]["logprob_mismatch"] < 1e-4


def test_a_version_that_cannot_be_written_fails_the_job(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(StoredVersions, "put", fail)
    spec = overlapping_spec(tmp_path, generation={"weightSync": "storage"})
    assert run_job(spec, tmp_path, check=False).status.reason == "DiskFull"


def test_several_episode_processes_train_as_one_does(tmp_path):
    results = {}
    for count in (3, 1):
        result = run_job(
            overlapping_spec(tmp_path, staleness=0, generation={"episodeProcesses": count}), tmp_path, str(count)
        )
        results[count] = [(line["row"], line["completion"], line["reward"]) for line in result.samples]
        callers = list(tmp_path.glob("caller-*"))
        assert len(callers) == count
        for caller in callers:
            caller.unlink()
    assert results[3] == results[1]


def sized(rows, new_tokens, rewards=({"type": "math"},), **fields):
    algorithm = {"name": "grpo", "samplesPerPrompt": 16}
    return server_spec(
        algorithm=algorithm, batchSize=rows, sampling={"maxNewTokens": new_tokens}, rewards=list(rewards), **fields
    )


def test_processes_grow_with_the_load_up_to_the_cores_and_share_a_rewards_concurrency():
    for load, processes in {(8, 256): 1, (512, 256): 8, (64, 32768): 4, (512, 32768): 16}.items():
        assert episode_processes(sized(*load), 16) == processes
    spec = sized(512, 32768, [{"type": "math", "concurrency": 5}, {"type": "http", "url": "http://grader"}])
    assert episode_processes(spec, 16) == 5
    parts = [[reward.concurrency for reward in rewards_of_process(spec, index, 3)] for index in range(3)]
    assert parts == [[2, 11], [2, 11], [1, 10]]
    with pytest.raises(ManifestError, match=r"rewards\[0\].concurrency"):
        make_plan(sized(8, 8, [{"type": "math", "concurrency": 1}], generation={"episodeProcesses": 2}))
