"""One `kubectl apply` runs jobs that start from each other's models."""

import numpy as np

from tests.e2e.marks import SLOW
from tests.e2e.team import Job
from tests.e2e.tiny_jobs import metric, tiny_job, weights

pytestmark = SLOW


def test_sft_then_a_reward_model_then_ppo(tiny_team, tmp_path):
    frozen = {"fromJob": "sft", "optimizer": {"learningRate": 0}}
    tiny_team.apply(
        tiny_job("ppo", "ppo", models={"actor": frozen}, rewards=[{"type": "model", "fromJob": "reward"}]),
        tiny_job("reward", "rewardModel", models={"actor": {"fromJob": "sft"}}),
        tiny_job("sft", "sft"),
    )
    sft, reward, ppo = (Job(tiny_team, name) for name in ("sft", "reward", "ppo"))
    ppo.until("it says what it waits for", lambda status: status["phase"] == "Pending" and status["message"])
    assert not ppo.pods()
    for job in (sft, reward, ppo):
        job.succeeds()

    output = ppo.download(tmp_path)
    assert len(set(metric(output, "reward"))) == 3
    # At a learning rate of 0, PPO ends with exactly the model that it started from.
    np.testing.assert_equal(weights(output), weights(sft.download(tmp_path)))


def test_a_failed_job_says_why_and_fails_the_one_that_waits_for_it(tiny_team):
    first = tiny_team.submit(tiny_job("first", "sft", data={"train": [{"path": "missing.jsonl"}]}))
    second = tiny_team.submit(tiny_job("second", "sft", models={"actor": {"fromJob": "first"}}))

    cause = first.until("failure", lambda status: status["phase"] == "Failed")
    assert "missing.jsonl" in cause["message"]
    assert cause["restarts"] == 0
    assert "first" in second.until("failure", lambda status: status["phase"] == "Failed")["message"]
    assert not second.pods()
