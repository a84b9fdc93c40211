"""Whatever keeps a job from running shows in its conditions and events."""

import time

import pytest

from rljob_api.errors import ManifestError
from rljob_api.validation import parse_job
from rljob_operator.kube.kinds import CLAIMS, PODS, SERVICES, Kind
from tests.operator import kubelet
from tests.operator.team import DECOUPLED, TWO_PODS, manifest
from tests.support.cluster.waiting import wait_for

pytestmark = pytest.mark.usefixtures("operator")
QUOTAS = Kind("v1", "resourcequotas")


def container(**fields):
    return {"trainer": {"template": {"spec": {"containers": [{"name": "worker", **fields}]}}}}


def assert_shown(team, name, phase, reason, words):
    status = team.until(name, phase=phase, reason=reason)
    condition = status.condition("Failed" if phase == "Failed" else "Reconciling")
    event = team.until_event(name, reason)
    assert (condition.status, condition.reason, event["type"]) == ("True", reason, "Warning")
    assert words in condition.message and words in event["message"]


BEFORE_PODS = {
    "no-files": ({"files": ["absent"]}, "Pending", "ConfigMapNotFound", "spec.files[0]: there is no ConfigMap absent"),
    "no-claim": ({"storage": {"claimName": "absent"}}, "Pending", "ClaimNotFound", "PersistentVolumeClaim absent"),
    "no-profile": ({"profile": "fsat"}, "Pending", "ProfileNotFound", "`fast`"),
    "no-account": ({"serviceAccountName": "absent"}, "Pending", "PodRefused", '"absent" not found'),
    "as-root": (container(securityContext={"runAsUser": 0}), "Pending", "PodRefused", "PodSecurity"),
    "misspelt": (container(resourses={}), "Failed", "InvalidPod", "resourses"),
    "misshapen": (container(resources="lots"), "Failed", "InvalidPod", "spec.trainer.template"),
    "few-gpus": (
        container(resources={"limits": {"nvidia.com/gpu": 2}}) | {"allocation": "d4"},
        *("Failed", "InvalidPod", "under the 4"),
    ),
    "unshared": (TWO_PODS | {"storage": {}}, "Failed", "SharedStorageNeeded", "ReadWriteMany"),
    "no-queue": ({"scheduling": {"scheduler": "kueue"}}, "Failed", "InvalidSpec", "spec.scheduling.queue"),
    "circle": ({"models": {"actor": {"path": None, "fromJob": "circle"}}}, "Failed", "InvalidSpec", "itself"),
}


@pytest.mark.parametrize("name", BEFORE_PODS)
def test_what_keeps_pods_from_being_made(team, name):
    spec, *expected = BEFORE_PODS[name]
    team.submit(name, **spec)
    assert_shown(team, name, *expected)
    assert not team.objects(PODS, name)


IN_PODS = {
    "no-room": (kubelet.unschedulable, ["0/3 nodes: Insufficient nvidia.com/gpu"], "Unschedulable"),
    "unbound": (kubelet.unschedulable, ["pod has unbound immediate PersistentVolumeClaims"], "ClaimNotBound"),
    "no-image": (kubelet.waiting, ["ErrImagePull", "manifest unknown"], "ImagePullFailed"),
    "no-secret": (kubelet.waiting, ["CreateContainerConfigError", 'secret "hf" not found'], "MissingSecretOrConfigMap"),
}


@pytest.mark.parametrize("name", IN_PODS)
def test_what_keeps_a_pod_from_starting(team, name):
    status, arguments, reason = IN_PODS[name]
    team.submit(name)
    team.until_pods(name, "trainer-0-0")
    team.set_status(f"{name}-trainer-0-0", status(time.time(), *arguments))
    assert_shown(team, name, "Pending", reason, arguments[-1])


def test_a_volume_that_cannot_be_mounted_is_read_from_the_pods_events(api_server, team):
    team.submit("no-mount")
    pod = team.until_pods("no-mount", "trainer-0-0")["trainer-0-0"]["metadata"]
    message = 'MountVolume.SetUp failed for volume "keys" : secret "keys" not found'
    about = {"kind": "Pod", "name": pod["name"], "namespace": team.namespace, "uid": pod["uid"]}
    event = {"type": "Warning", "reason": "FailedMount", "message": message, "source": {"component": "kubelet"}}
    team.create({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "mount"}, "involvedObject": about, **event})
    team.bind(pod["name"])
    team.set_status(pod["name"], kubelet.waiting(time.time() - 60, "ContainerCreating"))
    assert_shown(team, "no-mount", "Pending", "MissingSecretOrConfigMap", message)
    assert api_server.kubectl("describe", "rljob", "no-mount", "-n", team.namespace).stdout.count("not found") >= 2


def allow_none(team, name, resource):
    spec = {"hard": {resource: "0"}}
    team.create({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": spec})
    wait_for(lambda: team.request("GET", QUOTAS, name)["status"].get("used"), "the quota to be counted")


def test_a_quota_shows_and_the_job_starts_when_it_is_lifted(small_team):
    team = small_team
    allow_none(team, "gpus", "requests.nvidia.com/gpu")
    team.submit("greedy")
    assert_shown(team, "greedy", "Pending", "QuotaExceeded", "nvidia.com/gpu")
    team.request("DELETE", QUOTAS, "gpus")
    team.until_pods("greedy", "trainer-0-0")
    team.until("greedy", reason="Scheduling", restarts=0)


def test_a_quota_that_wants_requests_is_not_taken_for_a_full_one(small_team):
    allow_none(small_team, "memory", "requests.memory")
    small_team.submit("modest")
    assert_shown(small_team, "modest", "Pending", "ResourcesRequired", "deriveResources")
    small_team.request("DELETE", QUOTAS, "memory")


def test_a_request_above_a_limit_ranges_default_waits_for_it(small_team):
    team, limits = small_team, {"limits": [{"type": "Container", "default": {"cpu": "2"}}]}
    team.create({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "small"}, "spec": limits})
    team.submit("ranged", profile="fast")
    team.submit("at-odds", **container(resources={"requests": {"cpu": 3}, "limits": {"cpu": 2}}))
    assert_shown(team, "ranged", "Pending", "LimitTooLow", "LimitRange")
    team.until("at-odds", phase="Failed", reason="InvalidPod")
    team.request("DELETE", Kind("v1", "limitranges"), "small")
    team.until_pods("ranged", "trainer-0-0")


def test_an_invalid_pod_does_not_end_a_job_that_has_begun(team):
    generation = {"replicas": 0, **container(resourses={})["trainer"]}
    team.start("begun", "trainer-0-0", generation=generation, **DECOUPLED)
    team.change("begun", generation={"replicas": 1})
    team.until_event("begun", "InvalidPod")
    assert team.status("begun").phase == "Starting"


def test_a_node_with_a_broken_device_is_named_and_kept_off(team):
    team.start("unlucky", "trainer-0-0")
    team.end("unlucky-trainer-0-0", "retry", "DeviceFault", "its device 0 multiplies wrongly.")
    assert "node: trainer 0: its device 0" in team.until_event("unlucky", "NodeAvoided")["message"]
    assert "'values': ['node']" in str(team.until_pods("unlucky", "trainer-0-0", "trainer-1-0")["trainer-1-0"]["spec"])


def test_a_refused_service_shows_and_is_made_when_it_can_be(small_team):
    team = small_team
    allow_none(team, "names", "services")
    team.submit("nameless", **DECOUPLED)
    team.until_pods("nameless", "trainer-0-0", "generation-0-0", "generation-0-1")
    team.run("nameless-trainer-0-0")
    assert_shown(team, "nameless", "Starting", "QuotaExceeded", "Service")
    team.request("DELETE", QUOTAS, "names")
    team.until("nameless", reason="Loading", restarts=0)
    assert team.objects(SERVICES, "nameless")


def test_a_job_starts_when_its_claim_appears(team):
    team.submit("patient", **TWO_PODS | {"storage": {"claimName": "later"}})
    team.until("patient", reason="ClaimNotFound")
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    team.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "later"}, "spec": spec})
    team.until_pods("patient", "trainer-0-0", "trainer-0-1")
    assert team.status("patient").output_uri.startswith("pvc://later/patient-")
    assert not team.objects(CLAIMS, "patient")


def test_a_bad_spec_fails_in_the_words_of_rljob_plan(team):
    with pytest.raises(ManifestError) as planned:
        parse_job(manifest("typo", allocation="vlm.d1+d1"))
    team.submit("typo", allocation="vlm.d1+d1")
    assert team.until("typo", phase="Failed", reason="InvalidSpec").message == str(planned.value)
