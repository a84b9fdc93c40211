"""`allocation: auto`, applied with kubectl: the first pod chooses, and the status keeps the choice."""

from tests.e2e.marks import SLOW
from tests.e2e.tiny_jobs import LINGER, tiny_job

pytestmark = SLOW


def test_the_choice_outlives_a_restart(tiny_team):
    manifest = tiny_job("auto", "grpo", allocation="auto", devices=2, steps=200, hooks=LINGER)
    manifest["spec"]["algorithm"]["maxStaleness"] = 1
    job = tiny_team.submit(manifest)
    choice = job.trains_on()["choice"]
    assert choice["allocation"] == "hf.d1m1p1+d1m1p1" and len(job.ready_pods("generation")) == 1
    tiny_team.kubectl("delete", "pod", *job.ready_pods("trainer"))
    job.until("a restart", lambda status: status["restarts"] == 1)
    assert job.trains_on()["choice"] == choice
