"""Each algorithm learns a toy task as a whole job, and does not when the sign of its loss is flipped."""

import pytest

from rljob_worker.algorithms.create import BUILT_IN
from tests.algorithms.toy import toy_spec
from tests.support.jobs import run_job
from tests.support.tiny import plain_model

# The steps that it gets, and what its last held-out evaluation must show.
TASKS = {
    "sft": (10, lambda first, last: last["eval/held/perplexity"] < 2 < first["eval/held/perplexity"]),
    "dpo": (6, lambda first, last: last["eval/loss"] < 0.4 and last["eval/held/accuracy"] == 1),
    "rewardModel": (6, lambda first, last: last["eval/loss"] < 0.4 and last["eval/held/accuracy"] == 1),
    "grpo": (15, lambda first, last: first["eval/reward"] < 0.65 and last["eval/reward"] > 0.8),
    "ppo": (15, lambda first, last: first["eval/reward"] < 0.65 and last["eval/reward"] > 0.8),
    "onlineDpo": (15, lambda first, last: first["eval/reward"] < 0.65 and last["eval/reward"] > 0.8),
}


def learns(name, folder, actor):
    steps, has_learned = TASKS[name]
    spec = toy_spec(folder, actor, name, steps=steps, rate=2e-2)
    result = run_job(spec | {"evaluation": {"samplesPerPrompt": 32}} if "rewards" in spec else spec, folder)
    assert [line["step"] for line in result.metrics] == list(range(steps + 1))
    assert plain_model(result.folder / "model", "score" if name == "rewardModel" else "language")
    return has_learned(result.metrics[0], result.metrics[-1])


@pytest.mark.parametrize("name", TASKS)
def test_it_learns(name, tmp_path, actor):
    assert learns(name, tmp_path, actor)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_it_does_not_learn_with_the_sign_of_its_loss_flipped(name, tmp_path, actor, monkeypatch):
    loss = BUILT_IN[name].loss
    monkeypatch.setattr(BUILT_IN[name], "loss", lambda *arguments: -loss(*arguments))
    assert not learns(name, tmp_path, actor)
