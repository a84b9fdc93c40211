"""Queues and gang schedulers, by their documented APIs: their kinds are installed, their controllers do not run."""

import time

import pytest

from rljob_operator.jobs.objects.queues import GANG_KINDS
from rljob_operator.kube.kinds import JOBS, PODS
from tests.operator import kubelet
from tests.operator.team import TWO_PODS
from tests.support.cluster.waiting import wait_for

pytestmark = pytest.mark.usefixtures("operator", "kinds")
GANG = TWO_PODS | {"allocation": "hf.d1+d2"}
PODS_AT_FIRST = ("trainer-0-0", "trainer-0-1", "generation-0-0")


@pytest.fixture(scope="module")
def kinds(api_server):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    objects = [{"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "low"}, "value": 1}]
    for api_version, plural in GANG_KINDS.values():
        group, version = api_version.split("/")
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": "Workload" if plural == "workloads" else "PodGroup"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
        objects.append(definition | {"metadata": {"name": f"{plural}.{group}"}})
    api_server.apply(*objects)
    wait_for(lambda: all(api_server.serves(kind.path(None)) for kind in GANG_KINDS.values()), "the kinds")


@pytest.mark.parametrize(
    ("scheduler", "scheduler_name", "section", "mark"),
    [
        ("volcano", "volcano", "annotations", "scheduling.k8s.io/group-name"),
        ("scheduler-plugins", "scheduler-plugins-scheduler", "labels", "scheduling.x-k8s.io/pod-group"),
    ],
)
def test_each_attempt_has_its_own_pod_group(team, scheduler, scheduler_name, section, mark):
    name, kind, queue = scheduler, GANG_KINDS[scheduler], {"queue": "research"} if scheduler == "volcano" else {}
    team.submit(name, scheduling={"scheduler": scheduler, "priorityClassName": "low", **queue}, **GANG)
    pods = team.until_pods(name, *PODS_AT_FIRST)
    ((first, group),) = team.objects(kind, name).items()
    expected = {"minMember": 2, "minResources": {"nvidia.com/gpu": "2"}}
    assert group["spec"] == expected | (queue and queue | {"priorityClassName": "low"})
    assert [pods[pod]["metadata"].get(section, {}).get(mark) for pod in PODS_AT_FIRST] == [first, first, None]
    assert {(pod["spec"]["schedulerName"], pod["spec"]["priority"]) for pod in pods.values()} == {(scheduler_name, 1)}
    team.request("DELETE", kind, first)
    team.run(f"{name}-trainer-0-0")
    assert wait_for(lambda: team.request("GET", kind, first), "the group to be made again")["spec"] == group["spec"]
    team.end(f"{name}-trainer-0-0", "preempted")
    pods = team.until_pods(name, "trainer-1-0", "trainer-1-1", "generation-0-0")
    assert list(team.objects(kind, name)) == [pods["trainer-1-0"]["metadata"][section][mark]] != [first]
    team.end(f"{name}-trainer-1-0", "done")
    wait_for(lambda: not team.objects(kind, name), "the group to be deleted")


def test_a_quantity_that_cannot_be_added_up_fails_the_job(team):
    sidecar = {"name": "proxy", "image": "proxy", "resources": {"requests": {"cpu": None, "memory": "8GB"}}}
    team.submit(
        "sloppy", scheduling={"scheduler": "volcano"}, trainer={"template": {"spec": {"containers": [sidecar]}}}
    )
    assert "memory: `8GB` is not a quantity" in team.until("sloppy", phase="Failed", reason="InvalidPod").message


def admit(team, pod):
    """What Kueue does for a pod of a group: holds it with a finalizer, and makes a Workload of the group's name."""
    kind, group = GANG_KINDS["kueue"], pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"]
    team.request("PATCH", PODS, pod["metadata"]["name"], {"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}})
    if not team.request("GET", kind, group):
        team.create({"apiVersion": kind.api_version, "kind": "Workload", "metadata": {"name": group}})
    return group


def test_a_job_that_kueue_preempts_queues_again_as_a_new_group(team):
    workloads = GANG_KINDS["kueue"]
    team.submit("kueued", backoffLimit=0, scheduling={"scheduler": "kueue", "queue": "research"}, **GANG)
    pods = team.until_pods("kueued", *PODS_AT_FIRST)
    assert {pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for pod in pods.values()} == {"research"}
    assert pods["trainer-0-1"]["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"
    assert "kueue.x-k8s.io/pod-group-name" not in pods["generation-0-0"]["metadata"]["labels"]
    team.set_status("kueued-trainer-0-0", kubelet.unschedulable(time.time(), "gated", "SchedulingGated"))
    team.until("kueued", phase="Pending", reason="Queued")
    (first,) = {admit(team, pods[pod]) for pod in PODS_AT_FIRST[:2]}
    reserved = {"type": "QuotaReserved", "status": "False", "message": "2 more needed"}
    team.request("PATCH", workloads, first, {"status": {"conditions": [reserved]}})
    team.until("kueued", reason="Queued", message="Kueue has not admitted it: 2 more needed")
    for pod in ("kueued-trainer-0-0", "kueued-trainer-0-1"):
        team.run(pod)
    now = time.time()
    team.set_status("kueued-trainer-0-0", kubelet.disrupted(kubelet.running(now), now, "Evicted", "TerminationTarget"))
    team.request("DELETE", PODS, "kueued-trainer-0-0")
    team.until("kueued", phase="Restarting", reason="Preempted", failures=0)
    for pod in ("kueued-trainer-0-0", "kueued-trainer-0-1"):
        team.end(pod, "preempted")
    # The finalizer still holds the old pods.
    pods = team.until_pods("kueued", *PODS_AT_FIRST, "trainer-1-0", "trainer-1-1")
    second = admit(team, pods["trainer-1-0"])
    assert first != second
    assert team.request("GET", workloads, first), "Kueue finishes it, and would take the pods' logs with a deleted one"
    team.request("DELETE", JOBS, "kueued")
    wait_for(lambda: not team.request("GET", workloads, second), "the deleted job's Workload to go")
