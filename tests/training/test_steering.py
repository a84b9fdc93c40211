"""A run whose settings are changed on the way, or after its end, under `rljob run`."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from rljob_api.errors import ManifestError
from tests.support.jobs import manifest_of, read_rows, run_job, start_job, write_rows
from tests.support.runs.specs import GRPO, PPO, SFT, TWO_PODS, assert_same_run, checkpoints_of, hold_before, weights_of
from tests.support.tiny import plain_model

slow = pytest.mark.slow
RATE = "spec.models.actor.optimizer.learningRate"
RELEASED = Path(__file__).parents[1] / "released/0.1.0/job"
NO_CHECKPOINTS = {"checkpoint": {"everySteps": 100}}


def at_rate(rate, **actor):
    return {"models": {"actor": {"path": "./tiny", "optimizer": {"learningRate": rate}, **actor}}}


def stop_after(step, spec, folder, output="output"):
    with start_job(spec, folder, output) as job:
        hold_before(job, folder, step)
        job.suspend()
        earlier = job.result.log.count("asked to stop")
        job.until(lambda: job.result.log.count("asked to stop") > earlier, "the request to stop")
        (folder / "hold").unlink()
        assert job.finish(check=False).status.progress.checkpoint_step == step


def edits_of(result):
    return [(edit.step, edit.field, edit.was, edit.now) for edit in result.status.edits]


def test_edits_take_effect_at_the_next_step_and_are_recorded_there(folder):
    spec = SFT | at_rate(0.01) | NO_CHECKPOINTS | {"steps": 3}
    stop_after(2, spec, folder)
    result = run_job(spec | at_rate(0.0) | {"steps": 4, "checkpoint": {"everySteps": 2}}, folder)

    assert [line["learning_rate"] for line in result.metrics] == [0.01, 0.01, 0, 0]
    made = [(3, "spec.steps", 3, 4), (3, RATE, 0.01, 0), (3, "spec.checkpoint.everySteps", 100, 2)]
    assert (edits_of(result), result.status.warnings) == (made, [])
    assert len(json.loads((result.folder / "job.json").read_text())["changes"]) == 3
    assert "From step 3, steps: 3 to 4" in (result.folder / "model/README.md").read_text()
    assert checkpoints_of(result.folder) == ["step-000002-attempt-0", "step-000004-attempt-1"]


@slow
def test_the_kl_coefficient_and_the_weights_change_what_is_trained_as_in_a_fork(folder):
    spec = GRPO | NO_CHECKPOINTS | {"algorithm": {"name": "grpo", "samplesPerPrompt": 3}, "steps": 4}
    stop_after(2, spec, folder)
    edited = spec | {"algorithm": GRPO["algorithm"], "rewards": [GRPO["rewards"][0] | {"weight": -2}]}
    fork = run_job(edited | {"resumeFrom": {"path": "output"}}, folder, "fork")
    result = run_job(edited, folder)

    assert_same_run(result, fork)
    assert [line.get("kl", 0) > 0 for line in result.metrics] == [False, False, True, True]
    assert [line["reward"] / line["reward/variety"] for line in result.metrics] == pytest.approx([1, 1, -2, -2])
    assert edits_of(result) == [(3, "spec.algorithm.klCoefficient", 0, 0.05), (3, "spec.rewards[0].weight", 1, -2)]
    assert not any("differ from before" in warning for warning in result.status.warnings)


@slow
@pytest.mark.parametrize(
    "spec",
    [
        GRPO | at_rate(0.01),
        SFT | at_rate(0.01, lora={"rank": 2}) | NO_CHECKPOINTS,
        PPO | at_rate(0.01) | NO_CHECKPOINTS,
        SFT | at_rate(0.01) | NO_CHECKPOINTS | {"export": {"dtype": "bfloat16"}},
    ],
    ids=["due", "adapters", "critic", "rounded"],
)
def test_a_job_that_kept_its_optimizer_is_extended_to_an_unbroken_ones_end(folder, spec):
    run_job(spec | {"steps": 2}, folder)
    assert_same_run(run_job(spec | {"steps": 4}, folder), run_job(spec | {"steps": 4}, folder, "unbroken"))


@pytest.mark.parametrize("spec", [SFT, pytest.param(GRPO | TWO_PODS, marks=slow)])
def test_without_a_last_checkpoint_it_goes_on_from_the_weights_and_says_so(folder, spec):
    spec = spec | at_rate(0.01)
    first = weights_of(run_job(spec | {"steps": 3}, folder).folder)
    result = run_job(spec | at_rate(0.0) | {"steps": 4}, folder)

    assert any("goes on from its model's weights, and the optimizer starts anew" in w for w in result.status.warnings)
    assert [line["learning_rate"] for line in result.metrics] == [0.01, 0.01, 0.01, 0]
    assert result.metrics[-1]["epoch"] == 1 and (4, "spec.steps", 3, 4) in edits_of(result)
    for name in ("model", "exports/result-3"):
        torch.testing.assert_close(weights_of(result.folder, name), first, rtol=0, atol=0)


@slow
def test_a_longer_schedule_is_followed_from_where_the_job_is_and_its_jump_is_told(folder):
    spec = SFT | {"models": {"actor": {"path": "./tiny", "optimizer": {"learningRate": 0.08, "schedule": "linear"}}}}
    run_job(spec | {"steps": 2}, folder)
    result = run_job(spec | {"steps": 8}, folder)
    assert [line["learning_rate"] for line in result.metrics[:4]] == pytest.approx([0.08, 0.04, 0.06, 0.05])
    assert "from 50.0% of its peak at step 2 to 75.0% at step 3" in result.status.warnings[0]


@slow
def test_steps_below_the_present_one_end_the_job_there_with_an_evaluation(folder):
    held_out = [{"path": write_rows(folder / "held.jsonl", [{"prompt": "say", "completion": "ab"}])}]
    spec = GRPO | at_rate(0.01) | {"data": GRPO["data"] | {"eval": held_out}}
    stop_after(3, spec, folder)
    result, unbroken = run_job(spec | {"steps": 1}, folder), run_job(spec | {"steps": 3}, folder, "unbroken")

    assert_same_run(result, unbroken)
    assert "eval/reward" in result.metrics[-1] and result.status.progress.total_steps == 3
    assert any("was to end at step 1, but had trained 3" in warning for warning in result.status.warnings)


@slow
def test_a_job_stays_with_the_model_that_it_began_with_when_that_job_is_extended(folder, run):
    first = manifest_of(SFT | at_rate(0.01) | {"steps": 1}, "first")
    second = SFT | {"models": {"actor": {"fromJob": "first", "lora": {"rank": 2}}}, "steps": 3}
    run(first)
    unbroken = run_job(second, folder, "outputs/unbroken")
    stop_after(2, second, folder, "outputs/second")
    run(first, overrides=["steps=3"])
    result = run_job(second, folder, "outputs/second")
    assert_same_run(result, unbroken)
    assert "began with the result of first at step 1" in result.status.warnings[0]


@slow
def test_a_finished_run_takes_edits_only_with_more_steps_and_says_how_to_fork(folder, run):
    run(spec := SFT | {"steps": 1})
    for overrides, words in [
        (["models.actor.optimizer.learningRate=0.5"], "also raise spec.steps above 1"),
        (["export.dtype=bfloat16"], "use: rljob export"),
        (["steps=2", "seed=1"], r"other settings: spec\.seed\.\nTo fork it from its model"),
    ]:
        with pytest.raises(ManifestError, match=words):
            run(spec, overrides=overrides)
    assert "it goes on with other values of spec.steps, spec.epochs" in run(spec, overrides=["steps=null", "epochs=1"])
    assert [line["step"] for line in read_rows(folder / "outputs/test/metrics.jsonl")] == [1, 2, 3]


@slow
def test_an_extension_that_stops_before_its_trainer_is_up_does_not_pass_for_finished(folder):
    run_job(SFT | {"steps": 1}, folder)
    with start_job(longer := SFT | {"steps": 2}, folder):
        pass
    assert [line["step"] for line in read_rows(folder / "output/metrics.jsonl")] == [1]
    assert [line["step"] for line in run_job(longer, folder).metrics] == [1, 2]


@slow
@pytest.mark.parametrize("length", [{"steps": 3}, {"steps": None, "epochs": 1}])
def test_a_fork_from_the_last_step_is_advised_to_be_longer_and_warns_if_it_is_not(folder, run, length):
    run(spec := SFT | length | {"checkpoint": {"everySteps": 3}})
    with pytest.raises(ManifestError) as refusal:
        run(spec, overrides=["seed=1"])
    output, *settings = shlex.split(re.search("add: (.*)", str(refusal.value))[1])[1::2]
    assert "Nothing is trained" not in run(spec, overrides=["seed=1", *settings], output=output)
    assert len(read_rows(Path(output, "metrics.jsonl"))) == 6
    assert "Nothing is trained" in run(spec, overrides=["seed=1", settings[0]], output="idle")


@slow
@pytest.mark.parametrize(("output", "step"), [("stopped", 3), ("finished", 4)])
def test_the_folders_of_release_0_1_0_are_steered_and_extended(tmp_path, output, step):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    spec, before = json.loads((folder / "job.yaml").read_text())["spec"], read_rows(folder / output / "metrics.jsonl")
    result = run_job(spec | {"steps": 5}, folder, output)

    assert result.metrics[: step - 1] == before and len(result.metrics) == 5
    assert edits_of(result) == [(step, "spec.steps", 3, 5)]
    unbroken = run_job(spec | {"steps": 5}, folder, "unbroken")
    assert [each["row"] for each in result.samples] == [each["row"] for each in unbroken.samples]
    assert plain_model(result.folder / "model")
