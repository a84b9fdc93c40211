"""Training across pods."""

import numpy as np

from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import metric, tiny_job

pytestmark = SLOW


def test_two_trainer_pods_train_as_one_device_does(tiny_team, tmp_path):
    settings = {"batchSize": 5, "steps": 4, "checkpoint": {"everySteps": 2}}
    spread = {"allocation": "d2m1p1", "trainer": {"devicesPerPod": 1}, "storage": {"accessModes": ["ReadWriteMany"]}}
    two = tiny_team.submit(tiny_job("two", "sft", **settings, **spread))
    one = tiny_team.submit(tiny_job("one", "sft", **settings))
    assert two.succeeds()["restarts"] == 0
    assert len(two.pods("trainer")) == 2
    one.succeeds()

    output, expected = two.download(tmp_path), one.download(tmp_path)
    assert metric(output, "loss")[-1] < metric(output, "loss")[0]
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(metric(output, name), metric(expected, name), rtol=1e-4)
