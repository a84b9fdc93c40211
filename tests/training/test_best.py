"""checkpoint.keepBest and patience. The evaluation's metric is scripted, so that the best step is known."""

import json
import re

import pytest
import torch

from rljob.local.summary import summarize
from rljob_api.errors import ManifestError
from rljob_api.validation import parse_spec
from rljob_worker.output.store import Store
from tests.support.jobs import run_job, write_rows
from tests.support.runs.specs import GRPO, SFT, TWO_PODS, checkpoints_of, weights_of
from tests.training.test_steering import at_rate, stop_after

slow = pytest.mark.slow
SCORES = [0.0, 1.0, 3.0, 3.0, 2.0, 1.0, 4.0, 0.0, 0.0]  # by step


def scripted(folder, sign=1, **checkpoint):
    code = f"def score(samples):\n    return {{'score': {sign} * {SCORES}[samples[0]['step']]}}\n"
    (folder / "scores.py").write_text(code)
    held_out = [{"path": write_rows(folder / "held.jsonl", [{"prompt": "say", "completion": "ab"}])}]
    best = {"keepBest": "eval/score", "better": "higher" if sign > 0 else "lower", "keep": 1, "exportEverySteps": 2}
    return (GRPO | at_rate(0.01)) | {
        "data": GRPO["data"] | {"eval": held_out},
        "evaluation": {"everySteps": 1, "postProcess": "scores:score"},
        "checkpoint": best | checkpoint,
        "steps": 8,
    }


def assert_ended(result, step, best):
    assert [line["step"] for line in result.metrics] == list(range(step + 1))
    assert result.status.progress.total_steps == step
    assert f"Finished at step {step}. The model is of step {best}," in result.status.message
    assert [int(name.split("-")[1]) for name in checkpoints_of(result.folder)] == sorted({best, step})
    exported = weights_of(result.folder, f"exports/step-{best}")
    torch.testing.assert_close(weights_of(result.folder), exported, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("sign", "layout"),
    [
        (-1, {}),
        pytest.param(1, TWO_PODS, marks=slow),
        pytest.param(1, {"allocation": "hf.d1+d2", "algorithm": GRPO["algorithm"] | {"maxStaleness": 2}}, marks=slow),
    ],
)
def test_the_job_stops_when_patience_ends_and_its_model_is_the_first_best(folder, sign, layout):
    result = run_job(spec := scripted(folder, sign, patience=2) | layout, folder)
    assert_ended(result, step=4, best=2)
    card = (result.folder / "model/README.md").read_text()
    summary = summarize(Store(str(result.folder)), parse_spec(spec))
    assert re.findall(r"Evaluation at step (\d)", summary) == ["0", "2", "4"]
    assert "| metric | step 0 | step 2 |" in card and f"| `eval/score` | {sign * 0.0:.4g} | {sign * 3} |" in card


@slow
def test_the_best_and_the_count_outlast_a_resume_and_more_patience_extends_the_job(folder):
    stop_after(3, spec := scripted(folder, patience=2), folder)
    assert_ended(run_job(spec, folder), step=4, best=2)
    with pytest.raises(ManifestError, match=r"also raise spec\.checkpoint\.patience above 2"):
        run_job(spec | {"steps": 20}, folder)

    result = run_job(scripted(folder, patience=4), folder)
    assert_ended(result, step=8, best=6)
    unbroken = run_job(scripted(folder), folder, "unbroken")
    torch.testing.assert_close(weights_of(result.folder), weights_of(unbroken.folder), rtol=0, atol=0)


@slow
def test_other_weights_of_the_rewards_start_the_search_again(folder):
    spec = scripted(folder, keepBest="eval/reward") | {"steps": 4}
    stop_after(2, spec, folder)
    result = run_job(spec | {"rewards": [GRPO["rewards"][0] | {"weight": 0.01}]}, folder)
    best = max(result.metrics[2:], key=lambda line: line["eval/reward"])
    assert best["eval/reward"] < result.metrics[1]["eval/reward"]
    assert json.loads((result.folder / "job.json").read_text())["result"]["modelStep"] == best["step"]
    assert any("starts again at step 2" in warning for warning in result.status.warnings)


@slow
def test_a_loss_is_best_where_it_is_lowest_and_a_misspelt_metric_fails_before_training(folder):
    spec = SFT | at_rate(0.3) | {"data": scripted(folder)["data"], "evaluation": {"everySteps": 1}}
    result = run_job(spec | {"checkpoint": {"keepBest": "eval/loss"}}, folder)
    lowest = min(result.metrics[1:], key=lambda line: line["eval/loss"])
    assert f"The model is of step {lowest['step']}," in result.status.message

    failed = run_job(spec | {"checkpoint": {"keepBest": "eval/los", "better": "lower"}}, folder, "typo", check=False)
    assert "Did you mean `eval/loss`?" in failed.status.message and failed.metrics == []
