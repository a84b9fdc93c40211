"""What whole jobs log, skip and refuse."""

import json
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rljob_api.status import Phase
from tests.algorithms.toy import toy_spec, weights_in
from tests.support.jobs import read_rows, run_job
from tests.support.tiny import EOS, tiny_tokenizer

ALWAYS = {"step", "loss", "grad_norm", "learning_rate", "step_seconds", "tokens"}
SAMPLED = ALWAYS | {"reward", "completion_tokens", "staleness"}

RECORDING = """
import json
from rljob_worker.algorithms.grpo import Grpo

def record(name, value):
    with open(name, "a") as file:
        print(json.dumps(value), file=file)

class Recording(Grpo):
    def prepare(self, batch, models):
        for ids in batch.tokens[batch.loss_mask].split(batch.loss_lengths.tolist()):
            record("trained.jsonl", ids.tolist())
        return super().prepare(batch, models)

def before(step):
    record("hooks.jsonl", ["before", step])
    return {"mine/before": step}

def after(step, metrics):
    record("hooks.jsonl", ["after", step])
    return {"mine/twice": 2 * metrics["reward"], "loss": 123}
"""
RECORDING_REWARD = """
import json

def score(completion_ids, **columns):
    with open("sampled.jsonl", "a") as file:
        file.write("".join(json.dumps(ids) + "\\n" for ids in completion_ids))
    return [len(ids) / 10 for ids in completion_ids]

def sometimes(completion_ids, **columns):
    return [4.0 if index % 2 else None for index in range(len(completion_ids))]
"""


@pytest.fixture(scope="module")
def full(tmp_path_factory, actor):
    """One job with everything around the loop switched on, on two ranks."""
    folder = tmp_path_factory.mktemp("full")
    calls = ["actor_gen", "actor_train"]
    spec = toy_spec(
        folder,
        actor,
        {"name": "recording:Recording", "calls": calls, "klCoefficient": 0.02, "klPlacement": "reward"},
        steps=3,
        allocation="d2",
        sampling={"maxNewTokens": 24, "temperature": 0.7, "topP": 0.9, "topK": 200, "stopTokenIds": [*range(30, 40)]},
        rewards=[
            {"type": "python", "function": "scores:score"},
            {"type": "python", "function": "scores:sometimes", "weight": 0.5},
        ],
        hooks={"beforeStep": "recording:before", "afterStep": "recording:after"},
        evaluation={"everySteps": 2},
        checkpoint={"exportEverySteps": 2},
        logging={"tensorboard": True, "profileSteps": [2], "samplesPerStep": 32},
    )
    spec["models"]["actor"]["optimizer"] |= {"schedule": "linear", "warmupSteps": 1}
    (folder / "recording.py").write_text(RECORDING)
    (folder / "scores.py").write_text(RECORDING_REWARD)
    return run_job(spec, folder)


def test_each_step_has_one_line_with_its_evaluation(full):
    assert [(line["step"], "eval/held/reward" in line) for line in full.metrics] == [
        (0, True),
        (1, False),
        (2, True),
        (3, True),
    ]
    for line in full.metrics[1:]:
        assert line.keys() >= SAMPLED | {"kl", "time/rollouts", "time/ref_inf", "time/actor_train"}
        assert line["memory/peak_host_bytes"] > 1e8
    assert [line["learning_rate"] for line in full.metrics[1:]] == [0.01, 0.01, 0.005]
    assert len(read_rows(full.folder / "evaluation/step-2.jsonl")) == 3
    assert weights_in(full.folder / "exports/step-2").keys() == weights_in(full.folder / "model").keys() != set()


def test_statistics_are_those_of_the_whole_batch(full):
    for line in full.metrics[1:]:
        samples = [sample for sample in full.samples if sample["step"] == line["step"]]
        assert len(samples) == 32
        assert line["reward"] == pytest.approx(sum(sample["reward"] for sample in samples) / 32)
        assert line["completion_tokens"] == pytest.approx(sum(10 * sample["rewards"]["score"] for sample in samples))
        assert line["reward/sometimes"] == 4
        assert line["reward"] == pytest.approx(line["reward/score"] + 1)


def test_the_trained_tokens_are_the_sampled_ones_with_their_last(full):
    sampled, trained = (read_rows(full.folder.parent / f"{name}.jsonl") for name in ("sampled", "trained"))
    tokenizer = tiny_tokenizer()
    assert len(trained) == 2 * 3 * 32
    assert all(ids in sampled for ids in trained)
    assert any(ids[-1] == EOS for ids in trained)
    assert any(tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != ids for ids in trained)


def test_generator_and_trainer_agree_after_updates_and_with_a_temperature_and_top_p(full):
    assert max(line["logprob_mismatch_max"] for line in full.metrics[1:]) < 1e-4
    assert abs(full.metrics[1]["kl"]) < 1e-5 < abs(full.metrics[3]["kl"])


def test_hooks_run_once_and_add_metrics_but_replace_none(full):
    assert read_rows(full.folder.parent / "hooks.jsonl") == [[at, n] for n in (1, 2, 3) for at in ("before", "after")]
    line = full.metrics[2]
    assert (line["mine/before"], line["mine/twice"]) == (2, 2 * line["reward"])
    assert line["loss"] != 123


def test_tensorboard_gets_the_metrics(full):
    events = EventAccumulator(str(full.folder / "tensorboard")).Reload().Scalars("reward")
    assert len(events) == 3
    assert {event.step: event.value for event in events} == pytest.approx(
        {line["step"]: line["reward"] for line in full.metrics[1:]}
    )


def test_only_the_chosen_step_is_profiled(full):
    (trace,) = (full.folder / "profiles").iterdir()
    assert trace.name == "step-2.json"
    assert any(event.get("name") == "aten::linear" for event in json.loads(trace.read_text())["traceEvents"])


@pytest.mark.parametrize("kl", [0, pytest.param(0.1, marks=pytest.mark.slow)])
def test_equal_rewards_skip_the_update_and_warn(tmp_path, actor, kl):
    code = "def low(completions, **columns): return [0.35] * len(completions)"
    result = run_job(toy_spec(tmp_path, actor, {"name": "grpo", "klCoefficient": kl}, code, steps=4), tmp_path)
    assert [line.keys() >= SAMPLED for line in result.metrics[1:]] == [True] * 4
    assert any("nothing to learn from" in warning for warning in result.status.warnings)
    if not kl:
        assert [line["skipped_steps"] for line in result.metrics[1:]] == [1, 2, 3, 4]
        torch.testing.assert_close(weights_in(result.folder / "model"), weights_in(actor), rtol=0, atol=0)


def test_resampling_fills_the_batch_with_groups_whose_rewards_differ(tmp_path, actor):
    code = """
    def low(prompts, **columns):
        return [index * (prompt in ("ab", "kl", "m", "nop")) for index, prompt in enumerate(prompts)]
    """
    spec = toy_spec(tmp_path, actor, {"name": "grpo", "resampleRounds": 3, "samplesPerPrompt": 2}, code, steps=2)
    spec["data"] = {"train": spec["data"]["train"], "shuffle": False}
    result = run_job(spec | {"batchSize": 2}, tmp_path)
    # The batches are [ab cde] [f ghij] [kl m], and then [nop qr] [ab cde].
    assert [line["resampled_rows"] for line in result.metrics] == [4, 2]
    assert [line["advantage_size"] for line in result.metrics] == pytest.approx([0.5**0.5] * 2, rel=1e-3)
    assert result.metrics[0]["equal_rewards_share"] == 0.5


def test_a_rehearsal_is_short_and_makes_its_updates_without_any_reward(tmp_path, actor):
    code = "def low(completions, **columns): return [0] * len(completions)"
    algorithm = {"name": "grpo", "maskTruncated": True, "resampleRounds": 2}
    spec = toy_spec(tmp_path, actor, algorithm, code, steps=100, rehearsal=True)
    spec["data"]["eval"] = spec["data"]["train"]
    first, *steps = run_job(spec, tmp_path).metrics
    assert first["eval/completion_tokens"] <= 4 * 3
    assert [(line["reward"], line["updates"]) for line in steps] == [(0, 1)] * 3


@pytest.mark.slow
def test_generation_that_runs_ahead_shows_in_the_metrics_and_still_teaches(tmp_path, actor):
    algorithm = {"name": "grpo", "maxStaleness": 2}
    spec = toy_spec(tmp_path, actor, algorithm, steps=25, allocation="hf.d1m1p1+d1m1p1")
    _, *steps = run_job(spec, tmp_path).metrics
    assert max(line["staleness"] for line in steps) in (1, 2)
    assert all(0 <= line["time/waiting_share"] <= 1 for line in steps)
    updated = [line for line in steps if line["updates"]]  # the others measure no probabilities
    assert max(line["logprob_mismatch_max"] for line in updated if not line["staleness"]) < 1e-4
    assert any(line["logprob_mismatch"] > 0.01 and line["importance_weight"] != 1 for line in updated)
    assert sum(line["reward"] for line in steps[-5:]) / 5 > 0.8


OVERFLOWING = """
from rljob_worker.algorithms.sft import Sft

class Overflowing(Sft):
    step = 0

    def state(self):
        return {"step": self.step}

    def load_state(self, state):
        self.step = state["step"]

    def prepare(self, batch, models):
        self.step += 1
        return super().prepare(batch, models)

    def loss(self, batch, outputs):
        return super().loss(batch, outputs) * (float("nan") if self.step in self.settings.args["steps"] else 1)
"""


def custom_sft(folder, actor, name, code, args=None, **fields):
    spec = toy_spec(folder, actor, "sft", code, **fields)
    return spec | {"algorithm": {"name": f"toy:{name}", "calls": ["actor_train"], "args": args}}


def test_a_gradient_that_is_not_finite_is_skipped(tmp_path, actor):
    result = run_job(custom_sft(tmp_path, actor, "Overflowing", OVERFLOWING, {"steps": [2]}, steps=3), tmp_path)
    assert "NaN" not in (result.folder / "metrics.jsonl").read_text()
    assert all(line.keys() >= ALWAYS for line in result.metrics[1:])
    assert [(line["non_finite_updates"], line["skipped_steps"]) for line in result.metrics[1:]] == [
        (0, 0),
        (1, 1),
        (0, 1),
    ]
    assert result.metrics[2]["loss"] is None
    assert math.isfinite(result.metrics[3]["loss"])
    assert any("step 2 was not finite" in warning for warning in result.status.warnings)


@pytest.mark.parametrize(("steps", "bad", "failing"), [(30, [1, *range(3, 31)], 12), (2, [1, 2], 2)])
def test_a_gradient_that_stays_not_finite_fails_the_job(tmp_path, actor, steps, bad, failing):
    spec = custom_sft(tmp_path, actor, "Overflowing", OVERFLOWING, {"steps": bad}, steps=steps)
    result = run_job(spec, tmp_path, check=False)
    assert (result.status.phase, result.status.reason) == (Phase.FAILED, "NonFiniteGradient")
    assert f"up to step {failing}." in result.status.message
    assert not (result.folder / "model").exists()


MISTAKES = """
from rljob_worker.algorithms import Algorithm
from rljob_worker.algorithms.sft import Sft

class Lazy(Algorithm):
    pass

class Broken(Sft):
    def loss(self, batch, outputs):
        return batch.per_token["missing"]

class Misshapen(Sft):
    def prepare(self, batch, models):
        return batch.with_per_token(weight=batch.lengths)

class Undeclared(Sft):
    def prepare(self, batch, models):
        models.forward("ref_inf", batch)

class Forgetful(Sft):
    def prepare(self, batch, models):
        batch.select([0])

def raises(step):
    1 / 0

def chatty(step, metrics):
    return {"note": "fine"}
"""


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("low", {}, "spec.algorithm.name: `toy:low` is no algorithm"),
        ("Lazy", {}, "Give it an `updates` method"),
        ("Broken", {}, "Broken raised KeyError: 'missing' (toy.py, line 13)"),
        ("Misshapen", {}, "weight has 4 values, but the batch needs 16"),
        ("Forgetful", {}, "must return the batch"),
        ("Undeclared", {}, "spec.algorithm.calls: the algorithm makes the call ref_inf"),
        ("Sft", {"hooks": {"beforeStep": "toy:raises"}}, "spec.hooks.beforeStep: `toy:raises` raised ZeroDivision"),
        ("Sft", {"hooks": {"afterStep": "toy:chatty"}}, "Return a dict of names and numbers"),
        ("Sft", {"hooks": {"afterStep": "toy:chaty"}}, "Did you mean `chatty`?"),
    ],
)
def test_a_mistake_in_user_code_fails_at_once_and_says_where(tmp_path, actor, name, fields, message):
    spec = custom_sft(tmp_path, actor, name, MISTAKES, steps=1, backoffLimit=3, **fields)
    del spec["data"]["eval"]
    status = run_job(spec, tmp_path, check=False).status
    assert (status.phase, status.restarts) == (Phase.FAILED, 0)
    assert message in status.message
