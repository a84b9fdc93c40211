"""What is said about a job."""

import pytest

from rljob_operator.jobs.summary import summarize
from tests.support.manifests import grpo_with


@pytest.mark.parametrize(
    ("phase", "ready", "devices"),
    [("Pending", 0, (0, 12)), ("Running", 3, (10, 2)), ("Restarting", 4, (8, 4)), ("Suspended", 0, (0, 0))],
)
def test_devices_in_use_and_waited_for(phase, ready, devices):
    job = grpo_with("allocation=vllm.d4m2p1+d4m1p1", "metadata.namespace=team")
    status = {"phase": phase, "readyReplicas": ready, "progress": {"step": 10, "totalSteps": 30}}
    summary = summarize(job | {"status": status}, {"stepSeconds": 6})
    assert (summary["devices"]["inUse"], summary["devices"]["waitedFor"]) == devices
    assert summary["secondsLeft"] == (120 if phase == "Running" else None)
