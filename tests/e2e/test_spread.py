"""Every kind of connection between a job's pods, in one short job. It is the one to run on an IPv6 cluster."""

from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import tiny_job

pytestmark = SLOW


def test_two_trainers_and_a_server_find_each_other(tiny_team):
    spread = {"allocation": "hf.d1+d2", "trainer": {"devicesPerPod": 1}, "storage": {"accessModes": ["ReadWriteMany"]}}
    status = tiny_team.submit(tiny_job("spread", "grpo", backoffLimit=0, **spread)).succeeds()
    assert (status["progress"]["step"], status["restarts"]) == (3, 0)
    assert status["network"].startswith("Gloo, ")
