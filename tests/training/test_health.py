"""The warnings of a run that is going wrong. Each has a real job that raises it."""

import random

import pytest

from rljob_api.validation import parse_spec
from rljob_worker.training.health import Health
from tests.algorithms.toy import toy_spec
from tests.support.jobs import run_job, write_rows
from tests.support.tiny import CHAT_TEMPLATE

IDLE, COLLAPSED, CUT_OFF, DRIFTED = "nothing to learn from", "entropy has collapsed", "cut off", "drifted apart"
OVERFITTED = "held-out score fell"
HEALTHY = {"rows": 4, "reward": 0.5, "equal_rewards_share": 0.5, "completion_logprob": -1.5, "truncated_share": 0.1}


def kinds(warnings):
    return [kind for text in warnings for kind in (IDLE, COLLAPSED, CUT_OFF, DRIFTED, OVERFITTED) if kind in text]


def raised(folder, lines, algorithm="grpo", is_chat=True):
    health = Health(parse_spec(toy_spec(folder, "model", algorithm)), is_chat)
    return [text for step, line in enumerate(lines, 1) for text in health.warnings(HEALTHY | line | {"step": step})]


def evaluated(score, error=0.02):
    return {"eval/reward": score, "eval/reward_stderr": error}


RISING = [{"reward": step / 10} for step in range(8)]
CASES = {
    "never any spread": ([{"equal_rewards_share": 1}] * 3, {}, [IDLE]),
    "a few batches without spread": ([{}, *[{"equal_rewards_share": 1}] * 9], {}, []),
    "ppo compares across prompts": ([{"equal_rewards_share": 1, "reward_max": 1}] * 3, {"algorithm": "ppo"}, []),
    "ppo with one reward": ([{"reward_min": 1, "reward_max": 1}] * 3, {"algorithm": "ppo"}, [IDLE]),
    "all masked": ([{"updates": 0, "non_finite_updates": 0}] * 3, {}, [IDLE]),
    "collapse, told once": ([{}] * 3 + [{"completion_logprob": -0.01}] * 30, {}, [COLLAPSED]),
    "low entropy from the start": ([{"completion_logprob": -0.01}] * 30, {}, []),
    "a text that is continued": ([{"truncated_share": 1}] * 9, {"is_chat": False}, []),
    "completions that grow": ([{}] * 3 + [{"truncated_share": 0.6}] * 5, {"is_chat": False}, [CUT_OFF]),
    "a gap that staleness explains": ([{"logprob_mismatch": 0.2, "staleness": 2}] * 5, {}, []),
    "a gap that it does not": ([{"logprob_mismatch": 0.2, "staleness": 0}] * 3, {}, [DRIFTED]),
    "a held-out score that falls": ([evaluated(0.6), *RISING, {"reward": 0.8} | evaluated(0.4)], {}, [OVERFITTED]),
    "within its noise": ([evaluated(0.6, 0.1), *RISING, {"reward": 0.8} | evaluated(0.4, 0.1)], {}, []),
    "with the reward": ([evaluated(0.6), *RISING[::-1], {"reward": 0} | evaluated(0.4)], {}, []),
}


@pytest.mark.parametrize(("lines", "settings", "expected"), CASES.values(), ids=CASES)
def test_it_tells_trouble_from_what_looks_like_it(tmp_path, lines, settings, expected):
    warnings = raised(tmp_path, lines, **settings)
    assert kinds(warnings) == expected
    assert all(len(text) <= 500 for text in warnings), "a status would cut the fix off"


def test_a_run_that_has_learnt_its_prompts_is_told_so(tmp_path):
    (warning,) = raised(tmp_path, [{}] * 3 + [{"equal_rewards_share": 1, "reward": 1}] * 10)
    assert warning.startswith("Steps 4 to 13 had nothing")
    assert "add harder ones" in warning


def test_distillation_is_told_of_idle_rewards_only_if_they_have_a_weight(tmp_path):
    def warnings(weight):
        spec = toy_spec(tmp_path, "model", "distill", rewards=[{"type": "math", "weight": weight}])
        spec["models"]["teacher"] = {"path": "larger"}
        health = Health(parse_spec(spec), is_chat=True)
        return [text for n in range(1, 20) for text in health.warnings(HEALTHY | {"equal_rewards_share": 1, "step": n})]

    assert warnings(0) == []
    (warning,) = warnings(1)
    assert "nothing to learn from but the teacher" in warning


def test_noise_on_a_plateau_is_seldom_taken_for_overfitting(tmp_path):
    def plateau(chance):
        lines = [{"reward": chance.gauss(0.5, 0.1)} for _ in range(200)]
        return [line if n % 20 else line | evaluated(chance.gauss(0.5, 0.02)) for n, line in enumerate(lines)]

    assert sum(bool(raised(tmp_path, plateau(random.Random(seed)))) for seed in range(20)) <= 1


def test_no_spread_and_cut_off_completions_are_told_again_after_a_restart(tmp_path, actor):
    """The KL term still makes updates, and the prompts' rewards differ, which would both hide it."""
    code = "def low(prompts, **columns): return [len(prompt) for prompt in prompts]"
    spec = toy_spec(tmp_path, actor, {"name": "grpo", "klCoefficient": 0.1}, code, steps=5)
    spec["data"]["chatTemplate"] = CHAT_TEMPLATE
    warnings = run_job(spec, tmp_path).status.warnings
    assert kinds(warnings) == [IDLE, CUT_OFF]
    assert "`rljob score --samples`" in warnings[-2]
    assert "Raise sampling.maxNewTokens" in warnings[-1]
    extended = run_job(spec | {"steps": 6}, tmp_path)
    assert [text for text in extended.status.warnings if kinds([text])] == warnings[-2:]


@pytest.mark.slow
def test_a_learning_rate_that_is_too_high_collapses_the_entropy(tmp_path, actor):
    spec = toy_spec(tmp_path, actor, "grpo", "def low(completion_ids, **_): return [-ids[0] for ids in completion_ids]")
    spec["models"]["actor"]["optimizer"]["learningRate"] = 0.2
    result = run_job(spec | {"steps": 40, "sampling": {"maxNewTokens": 1}}, tmp_path)
    assert COLLAPSED in kinds(result.status.warnings), [line.get("completion_logprob") for line in result.metrics]


@pytest.mark.slow
def test_a_generator_that_lags_behind_large_steps_drifts(tmp_path, actor):
    code = "def low(completion_ids, **_): return [hash(tuple(ids)) % 97 for ids in completion_ids]"
    spec = toy_spec(tmp_path, actor, {"name": "grpo", "maxStaleness": 2}, code, rate=0.05, steps=8)
    hooks = {"beforeStep": "toy:slowly"}  # so that the generator is ahead, as it is of a large model's trainer
    (tmp_path / "toy.py").write_text(f"{code}\ndef slowly(step): __import__('time').sleep(1)")
    result = run_job(spec | {"allocation": "hf.d1+d1", "hooks": hooks}, tmp_path)
    (warning,) = (text for text in result.status.warnings if DRIFTED in text)
    assert "algorithm.maxStaleness" in warning


@pytest.mark.slow
def test_a_reward_that_is_at_odds_with_the_held_out_score(tmp_path, actor):
    code = "def high(completion_ids, **_): return [1 - each for each in low(completion_ids)]"
    rewards = [{"type": "python", "function": f"toy:{name}"} for name in ("low", "high")]
    spec = toy_spec(tmp_path, actor, "grpo", code, steps=12, rewards=rewards, evaluation={"samplesPerPrompt": 8})
    held_out = write_rows(tmp_path / "held.jsonl", [{"prompt": letter} for letter in "stuvwxyz"])
    spec["data"] = {
        "train": [{"path": "train.jsonl", "rewards": ["low"]}],
        "eval": [{"path": held_out, "rewards": ["high"]}],
    }
    assert kinds(run_job(spec, tmp_path).status.warnings) == [OVERFITTED]
