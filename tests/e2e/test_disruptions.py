"""A job goes on through what a cluster does to it, and ends as an undisturbed one would."""

import json

import numpy as np

from tests.e2e.marks import SLOW
from tests.e2e.team import step_of
from tests.e2e.tiny_jobs import LINGER, metric, tiny_job, weights
from tests.support.cluster.waiting import wait_for

pytestmark = SLOW
STEPS = 80


def evict(team, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": team.namespace}}
    path = f"/api/v1/namespaces/{team.namespace}/pods/{pod}/eviction"
    team.kubectl("create", "--raw", path, "-f-", input=json.dumps(eviction))


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def test_a_job_completes_through_every_disruption(release, tiny_team, tmp_path):
    team = tiny_team
    job = team.submit(tiny_job("disturbed", "grpo", steps=STEPS, hooks=LINGER, backoffLimit=0))
    undisturbed = team.submit(tiny_job("undisturbed", "grpo", steps=STEPS))
    job.trains_on()

    # There is no periodic checkpoint, so each step that is kept was saved within a grace period.
    for restarts, remove in enumerate(
        [lambda pod: team.kubectl("delete", "pod", pod), lambda pod: evict(team, pod)], 1
    ):
        reached = step_of(job.status)
        remove(*job.ready_pods("trainer"))
        job.until("a restart", lambda status, restarts=restarts: status["restarts"] == restarts)
        assert job.trains_on()["progress"]["checkpointStep"] >= reached

    reached = step_of(job.status)
    job.patch(suspend=True)
    team.kubectl("wait", "--for=condition=Suspended", f"rljob/{job.name}", "--timeout=9m")
    job.until("the pods to go", lambda _: not job.pods())
    job.patch(suspend=False)
    assert job.trains_on()["progress"]["checkpointStep"] >= reached

    trainers, killed = job.ready_pods("trainer"), names(release.operator_pods())
    team.cluster.kubectl("delete", "pod", "-n", release.namespace, *killed, "--force")
    job.trains_on(3)

    replaced = names(release.operator_pods())
    release.upgrade("--set=logFormat=json")
    wait_for(lambda: not names(release.operator_pods()) & replaced, "the upgraded operator", interval=1)
    job.trains_on()
    assert job.ready_pods("trainer") == trainers

    job.hurry()
    status = job.succeeds()
    assert (status["restarts"], status["failures"]) == (2, 0)
    undisturbed.succeeds()
    expected = undisturbed.download(tmp_path)

    team.kubectl("delete", "rljobs", "--all")
    kinds = "pods,services,secrets,configmaps,networkpolicies,persistentvolumeclaims"

    def only_claims_remain():
        return [item["kind"] for item in team.get(kinds, "-l", "rljob.dev/job")["items"]] == 2 * [
            "PersistentVolumeClaim"
        ]

    wait_for(only_claims_remain, "the jobs' objects to go", interval=1)
    output = team.download(status["outputUri"], tmp_path / job.name)
    assert metric(output, "step") == list(range(1, STEPS + 1))
    assert metric(output, "reward") == metric(expected, "reward")
    np.testing.assert_equal(weights(output), weights(expected))
