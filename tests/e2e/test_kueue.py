"""Jobs under Kueue: the cluster's own if it has one, and otherwise our stand-in."""

import json
import os
import subprocess
import sys

import pytest

from tests.e2e.marks import SLOW
from tests.e2e.team import step_of
from tests.e2e.tiny_jobs import LINGER, metric, tiny_job
from tests.support.cluster import kueue
from tests.support.cluster.images import ROOT
from tests.support.cluster.node import Node
from tests.support.cluster.processes import DIE_WITH_PARENT
from tests.support.cluster.waiting import wait_for

pytestmark = [*SLOW, pytest.mark.usefixtures("controller", "queue")]
TWO_PODS = {"allocation": "d2", "trainer": {"devicesPerPod": 1}, "storage": {"accessModes": ["ReadWriteMany"]}}


@pytest.fixture(scope="module")
def controller(release, tmp_path_factory):
    cluster, folder = release.cluster, tmp_path_factory.mktemp("kueue")
    release.upgrade("--set=scheduling.enabled={kueue}")
    if not isinstance(cluster, Node):
        if not cluster.kubectl("get", "crd", f"workloads.{kueue.GROUP}", "--ignore-not-found").stdout:
            pytest.skip("this cluster has no Kueue")
        yield
        return
    command = [*DIE_WITH_PARENT, *cluster.enter, sys.executable, "-m", kueue.__name__, folder]
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with subprocess.Popen(command, cwd=ROOT, env=direct | {"KUBECONFIG": str(cluster.kubeconfig)}) as stand_in:
        try:
            wait_for((folder / "ready").exists, "the stand-in for Kueue")
            yield
        finally:
            cluster.kubectl("delete", "mutatingwebhookconfiguration", kueue.WEBHOOK, "--ignore-not-found")
            stand_in.kill()


@pytest.fixture
def queue(controller, tiny_team):
    """It has room for two devices."""
    name = tiny_team.namespace
    flavor = {"name": name, "resources": [{"name": "cpu", "nominalQuota": "200m"}]}
    shared = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [{"coveredResources": ["cpu"], "flavors": [flavor]}],
    }
    specs = {"ResourceFlavor": {}, "ClusterQueue": shared, "LocalQueue": {"clusterQueue": name}}
    named = {"metadata": {"name": name}}
    tiny_team.apply(
        *({"apiVersion": kueue.API_VERSION, "kind": kind, "spec": spec} | named for kind, spec in specs.items()),
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000} | named,
    )
    yield
    tiny_team.kubectl("delete", "rljobs", "--all")
    wait_for(lambda: not tiny_team.get("pods,workloads")["items"], "Kueue to let go of the pods", 300, interval=1)
    tiny_team.kubectl("delete", "localqueue,clusterqueue,resourceflavor,priorityclass", name, "--wait=false")


def queued(team, name, scheduling=None, **spec):
    scheduling = {"scheduler": "kueue", "queue": team.namespace} | (scheduling or {})
    return team.submit(tiny_job(name, "sft", **{"backoffLimit": 0, "scheduling": scheduling} | spec))


def waits_for(job, words):
    return job.until(words, lambda status: status["reason"] == "Queued" and words in status["message"])


def fails(job):
    return job.until("its failure", lambda status: status["phase"] == "Failed")


def test_a_gang_is_admitted_preempted_and_admitted_again(tiny_team, tmp_path):
    team = tiny_team
    gang = queued(team, "gang", steps=80, hooks=LINGER, **TWO_PODS)
    reached = step_of(gang.trains_on())
    urgent = queued(team, "urgent", {"priorityClassName": team.namespace}, steps=80, hooks=LINGER)
    urgent.trains_on()
    assert waits_for(gang, "insufficient unused quota for cpu")["progress"]["checkpointStep"] >= reached

    urgent.hurry()
    urgent.succeeds()
    gang.trains_on()
    gang.hurry()
    status = gang.succeeds()
    assert (status["restarts"], status["failures"]) == (1, 0)
    assert metric(gang.download(tmp_path), "step") == list(range(1, 81))


def test_a_wait_has_kueues_own_reason(tiny_team):
    lost = queued(tiny_team, "lost", {"queue": "absent"})
    waits_for(lost, "LocalQueue absent doesn't exist")
    worker = {"name": "worker", "resources": {"requests": {"ephemeral-storage": "1Mi"}}}
    generation = {"template": {"spec": {"containers": [worker]}}}
    job = tiny_job("odd", "grpo", allocation="hf.d1+d1", generation=generation)
    job["spec"]["scheduling"] = {"scheduler": "kueue", "queue": tiny_team.namespace}
    tiny_team.submit(job).until("a server's wait", lambda status: "ephemeral-storage unavailable" in str(status))

    lost.patch(suspend=True)
    wait_for(lambda: not lost.pods(), "the suspended job's pods to go", interval=1)


def test_a_failed_trainer_gives_its_quota_back_and_keeps_its_log(tiny_team):
    broken = queued(tiny_team, "broken", hooks={"beforeStep": "recipe:absent"}, **TWO_PODS)
    assert fails(broken)["reason"] == "InvalidUserCode"
    queued(tiny_team, "next", **TWO_PODS).succeeds()
    assert "absent" in tiny_team.kubectl("logs", "-l", "rljob.dev/job=broken", "--tail=-1").stdout


def test_pods_that_never_get_ready_count_as_failures(tiny_team):
    """A real Kueue's waitForPodsReady.timeout must be five minutes or less."""
    status = fails(queued(tiny_team, "imageless", image="localhost/absent:1", backoffLimit=1))
    assert (status["reason"], status["failures"]) == ("BackoffLimitExceeded", 2)
    assert "PodsReadyTimeout" in status["message"]


def test_a_workload_that_is_deactivated_is_not_made_again(tiny_team):
    limit = {"template": {"metadata": {"labels": {f"{kueue.GROUP}/max-exec-time-seconds": "10"}}}}
    overdue = queued(tiny_team, "overdue", steps=400, hooks=LINGER, trainer=limit, backoffLimit=3)
    stopped = queued(tiny_team, "stopped", steps=400, hooks=LINGER, backoffLimit=3)
    stopped.trains_on()
    workload = stopped.pods()[0]["metadata"]["labels"][f"{kueue.GROUP}/pod-group-name"]
    tiny_team.kubectl("patch", "workload", workload, "--type=merge", "-p", json.dumps({"spec": {"active": False}}))

    for job, words in ((overdue, "maximum execution time"), (stopped, "is deactivated")):
        status = fails(job)
        assert (status["reason"], status["restarts"]) == ("Deactivated", 0) and words in status["message"]
