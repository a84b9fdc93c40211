"""Training across pods."""

import numpy as np

from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import LINGER, metric, tiny_job

pytestmark = SLOW
SETTINGS = {"batchSize": 5, "steps": 50, "checkpoint": {"everySteps": 4}}


def test_two_trainer_pods_train_as_one_device_does_also_when_one_is_killed(tiny_team, tmp_path):
    # A container's first process could not be killed from within.
    trainer = {"devicesPerPod": 1, "template": {"spec": {"shareProcessNamespace": True}}}
    spread = {"allocation": "d2m1p1", "trainer": trainer, "storage": {"accessModes": ["ReadWriteMany"]}}
    two = tiny_team.submit(tiny_job("two", "sft", hooks=LINGER, **SETTINGS, **spread))
    one = tiny_team.submit(tiny_job("one", "sft", **SETTINGS))

    two.until("a checkpoint", lambda status: status["progress"].get("checkpointStep"))
    _, second = two.ready_pods("trainer")
    tiny_team.run_script(second, "signal_worker.py", "kill", check=False)
    two.until("a restart", lambda status: status["restarts"])
    two.trains_on(1)
    two.hurry()
    status = two.succeeds()
    assert status["restarts"] == 1
    assert status["lastFailure"]["reason"] == "Killed", "the first cause counts, not the other pod's lost connection"
    one.succeeds()

    output, expected = two.download(tmp_path), one.download(tmp_path)
    assert metric(output, "loss")[-1] < metric(output, "loss")[0]
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(metric(output, name), metric(expected, name), rtol=1e-4)
