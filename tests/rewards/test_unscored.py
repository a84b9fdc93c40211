"""A completion that no reward applies to is neither better nor worse than the others."""

import pytest

from rljob_api.spec.rewards import RewardSpec
from rljob_worker.rewards.total import total_reward
from tests.data.helpers import spec_for, write_lines
from tests.rewards.helpers import function
from tests.support.jobs import run_job
from tests.support.tiny import tiny_model


def trained(folder, rewards, algorithm="grpo", **spec):
    """One step on one prompt, whose four completions get these rewards."""
    rows = write_lines("a.jsonl", [{"prompt": "a"}])
    spec |= {"rewards": [function(f"def f(completions): return {rewards}").as_written()], "steps": 1}
    spec |= {"models": {"actor": {"path": str(tiny_model(folder / "actor"))}}, "evaluation": {"samplesPerPrompt": 4}}
    written = spec_for(rows, data={"eval": [{"path": rows}]}, **spec).as_written()
    return run_job(written | {"algorithm": {"name": algorithm, "samplesPerPrompt": 4}}, folder)


def test_it_stays_out_of_the_baseline_the_mean_and_the_pass_rate(tmp_path):
    result = trained(tmp_path, [1, None, 1, None], logging={"samplesPerStep": 3})
    names = ("reward", "unscored_share", "advantage_size", "grad_norm", "equal_rewards_share", "eval/pass@1")
    assert [result.metrics[-1][name] for name in names] == [1, 0.5, 0, 0, 1, 1]
    assert [(line["reward"], line["group_size"]) for line in result.samples] == [(1, 4), (None, 4), (1, 4)]


@pytest.mark.slow
def test_it_is_never_the_worse_of_a_pair(tmp_path):
    assert trained(tmp_path, [1, None, 1, None], "onlineDpo").metrics[-1]["pairs"] == 0


def test_a_step_without_any_reward_is_skipped_with_a_warning(tmp_path):
    result = trained(tmp_path, [None] * 4)
    assert (result.metrics[-1]["skipped_steps"], "reward" in result.metrics[-1]) == (1, False)
    assert any("every reward gave None" in warning for warning in result.status.warnings)


@pytest.mark.parametrize(
    ("rewards", "total"),
    [({"a": None, "logged": 3}, None), ({"a": 0, "logged": None}, 0), ({"a": None, "a/error": 1}, -1)],
)
def test_only_a_reward_with_a_weight_scores_a_completion(rewards, total):
    specs = [RewardSpec(type="math", name="a", error_score=-1.0), RewardSpec(type="math", name="logged", weight=0.0)]
    assert total_reward(specs, rewards) == total


@pytest.mark.parametrize(("fields", "total"), [({}, None), ({"errorScore": -1.0}, 0)])
def test_a_dead_sandbox_is_no_wrong_answer(fields, total):
    specs = [RewardSpec.model_validate(each) for each in ({"type": "code"} | fields, {"type": "math"})]
    assert total_reward(specs, {"code": None, "code/error": 1.0, "math": 1.0}) == total
