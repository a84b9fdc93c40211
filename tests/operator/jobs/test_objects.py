"""What the operator builds for a job, and what it reads from a pod."""

import json

import pytest

from rljob_api.errors import ManifestError
from rljob_api.lifecycle import WorkerId
from rljob_api.protocol import Assignment, Outcome, Report
from rljob_api.status import Pinned, format_time
from rljob_api.validation import parse_job
from rljob_operator.controller.images import _with_digest
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.job import Job
from rljob_operator.jobs.objects.pods import choose_image, worker_pod
from rljob_operator.jobs.objects.shared import network_policies, secret, services
from rljob_operator.jobs.pod import Pod
from tests.operator import kubelet
from tests.operator.team import DECOUPLED, TWO_PODS, manifest

METADATA = {"namespace": "team", "uid": "0123abcd-0", "generation": 1, "resourceVersion": "1"}
H100 = {
    "nodeSelector": {"gpu": "h100"},
    "tolerations": [{"key": "gpu"}],
    "resourcesPerDevice": {"requests": {"cpu": "2500m", "memory": "1Ki"}},
    "resourcesPerPod": {"limits": {"rdma/hca": 1}, "requests": {"cpu": 2}},
    "capabilities": ["IPC_LOCK"],
    "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
}
CONFIG = Config(
    name="operator",
    namespace="system",
    worker={
        "images": {"hf": "plain", "vllm": "with-vllm", "sglang": "with-sglang"},
        "accelerator": "nvidia.com/gpu",
        "modelCache": {"claimName": "models"},
    },
    profiles={"h100": H100},
    networkPolicy={"readers": [{"podSelector": {"matchLabels": {"app": "operator"}}}]},
)


def job_of(name="job", **spec):
    return Job.read(manifest(name, METADATA | {"name": name}, **spec))


def pod_of(job, role="trainer", number=0, attempt=0, scheduler="none"):
    pinned = Pinned(trainer_image="t", generation_image="g", scheduler=scheduler)
    return worker_pod(job, pinned, WorkerId(role, number, attempt), CONFIG)


def main(pod):
    return pod["spec"]["containers"][0]


def env(pod):
    return {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in main(pod)["env"]}


def assignment(pod):
    return Assignment.model_validate_json(env(pod)["RLJOB_ASSIGNMENT"])


def volume_at(pod, path):
    name = next((mount["name"] for mount in main(pod)["volumeMounts"] if mount["mountPath"] == path), None)
    return next((volume for volume in pod["spec"]["volumes"] if volume["name"] == name), None)


def test_a_pod_has_shared_memory_its_devices_and_no_kubernetes_token():
    pod = pod_of(job_of(allocation="d2m2"))
    assert volume_at(pod, "/dev/shm")["emptyDir"] == {"medium": "Memory"}
    assert main(pod)["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert (pod["spec"]["automountServiceAccountToken"], assignment(pod).accelerator) == (False, "cuda")
    assert main(pod_of(job_of(accelerator="cpu")))["resources"]["limits"] == {}


def test_only_the_first_trainer_waits_for_its_curves_to_be_copied():
    job = job_of("x", **TWO_PODS)
    assert [assignment(pod_of(job, number=number)).followed for number in (0, 1)] == [True, False]


def test_trainers_can_look_each_other_up_before_they_are_ready_and_attempts_share_no_rendezvous():
    job = job_of("x" * 40, **TWO_PODS)
    (service,) = services(job)
    first, second = pod_of(job, attempt=9999), pod_of(job, number=1, attempt=9999)
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == ("None", True)
    assert service["spec"]["selector"].items() <= first["metadata"]["labels"].items()
    assert assignment(second).rendezvous == f"{first['spec']['hostname']}.{service['metadata']['name']}.team.svc:29500"
    assert assignment(second).rendezvous != assignment(pod_of(job, number=1)).rendezvous
    assert len(pod_of(job, number=65535, attempt=99999)["spec"]["hostname"]) <= 63


def test_only_the_jobs_pods_reach_all_ports_and_the_readers_only_one():
    job = job_of(**DECOUPLED)
    own, readers = network_policies(job, CONFIG)[0]["spec"]["ingress"]
    assert own == {"from": [{"podSelector": {"matchLabels": {"rljob.dev/job": "job", "rljob.dev/uid": job.uid}}}]}
    assert readers == {"from": CONFIG.network_policy.readers, "ports": [{"port": 8000, "protocol": "TCP"}]}


def test_a_profile_is_sized_to_the_pods_devices_and_threads_follow():
    job = job_of(allocation="hf.d1m2+d4", profile="h100", env=[{"name": "NCCL_DEBUG", "value": "INFO"}])
    pod = pod_of(job)
    requests = main(pod)["resources"]["requests"]
    assert (float(requests["cpu"]), requests["memory"], assignment(pod).threads) == (12, "4096", 3)
    assert main(pod_of(job, "generation"))["resources"]["limits"] == {"rdma/hca": "1", "nvidia.com/gpu": "2"}
    assert main(pod)["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert (pod["spec"]["nodeSelector"], env(pod)["NCCL_DEBUG"]) == ({"gpu": "h100"}, "INFO")


def test_a_template_is_merged_by_name_and_cannot_undo_what_the_life_cycle_needs():
    template = {
        "metadata": {
            "name": "mine",
            "labels": {"rljob.dev/role": "boss", "a": "b"},
            "ownerReferences": [{"name": "x"}],
        },
        "spec": {
            "restartPolicy": "Always",
            "terminationGracePeriodSeconds": 600,
            "tolerations": [{"key": "spot"}],
            "volumes": [{"name": "scratch", "hostPath": {"path": "/nvme"}}],
            "containers": [
                {"name": "proxy", "image": "proxy"},
                {"name": "worker", "env": [{"name": "NCCL_DEBUG", "valueFrom": {"fieldRef": {}}}]},
            ],
        },
    }
    pod = pod_of(job_of(profile="h100", trainer={"template": template}))
    assert [container["name"] for container in pod["spec"]["containers"]] == ["worker", "proxy"]
    assert pod["spec"]["tolerations"] == [{"key": "gpu"}, {"key": "spot"}]
    assert volume_at(pod, "/scratch") == {"name": "scratch", "hostPath": {"path": "/nvme"}}
    assert (env(pod)["NCCL_DEBUG"], assignment(pod).grace_seconds) == ({"fieldRef": {}}, 600)
    assert (pod["metadata"]["name"], pod["spec"]["restartPolicy"]) == ("job-trainer-0-0", "Never")
    assert [pod["metadata"]["labels"][name] for name in ("rljob.dev/role", "a")] == ["trainer", "b"]
    assert [owner["name"] for owner in pod["metadata"]["ownerReferences"]] == ["job"]


def test_credentials_reach_the_pod_by_reference_and_no_text_is_expanded():
    source, secrets = [{"secretRef": {"name": "hub"}}], [{"name": "registry"}]
    storage = {"uri": "s3://bucket/$(RLJOB_TOKEN)"}
    pod = pod_of(job_of(envFrom=source, imagePullSecrets=secrets, serviceAccountName="cloud", storage=storage))
    assert (main(pod)["envFrom"], pod["spec"]["imagePullSecrets"]) == (source, secrets)
    assert (pod["spec"]["serviceAccountName"], main(pod)["command"]) == ("cloud", ["python", "-m", "rljob_worker"])
    assert assignment(pod).output == "s3://bucket/$$(RLJOB_TOKEN)/job-0123abcd"
    assert assignment(pod).advertised_host == "$(RLJOB_POD_IP)"


@pytest.mark.parametrize(
    ("spec", "trainer", "generation"),
    [
        ({"allocation": "vllm.d1+d1"}, "plain", "with-vllm"),
        ({"generation": {"backend": "sglang"}}, "with-sglang", None),
        (
            {"allocation": "vllm.d1+d1", "image": "mine"}
            | {"generation": {"template": {"spec": {"containers": [{"name": "worker", "image": "theirs"}]}}}},
            "mine",
            "theirs",
        ),
    ],
)
def test_each_pod_gets_the_image_that_has_its_backend(spec, trainer, generation):
    assert choose_image(job_of(**spec), "trainer", CONFIG) == trainer
    assert generation is None or choose_image(job_of(**spec), "generation", CONFIG) == generation


def test_servers_get_staging_space_and_a_claim_only_if_weights_come_through_it():
    pod = pod_of(job_of(generation={"stagingSize": "40Gi"}, **DECOUPLED), "generation")
    assert volume_at(pod, "/scratch")["emptyDir"] == {"sizeLimit": "40Gi"}
    assert main(pod)["resources"]["requests"] == {"ephemeral-storage": "40Gi"}
    queued = pod_of(job_of(generation={"stagingSize": "40Gi"}, **DECOUPLED), "generation", scheduler="kueue")
    assert not main(queued)["resources"].get("requests")
    assert not any("persistentVolumeClaim" in volume for volume in pod["spec"]["volumes"])
    assert volume_at(pod_of(job_of(generation={"weightSync": "storage"}, **DECOUPLED), "generation"), "/storage")


def test_a_claim_is_one_volume_however_many_uses_it_has():
    job = job_of(storage={"claimName": "models"}, resumeFrom={"path": "pvc://models/earlier"})
    pod = pod_of(job)
    assert volume_at(pod, "/storage") is volume_at(pod, "/model-cache")
    assert sum("persistentVolumeClaim" in volume for volume in pod["spec"]["volumes"]) == 1
    given = json.loads(secret(job, b"key")["stringData"]["spec.json"])
    assert (given["resumeFrom"], env(pod)["HF_HUB_CACHE"]) == ({"path": "/storage/earlier"}, "/model-cache/hub")


@pytest.mark.parametrize(
    ("image", "image_id", "pinned"),
    [
        ("team/worker:1", "docker.io/team/worker@sha256:a", "team/worker:1@sha256:a"),
        ("host:5000/worker", "docker-pullable://host:5000/worker@sha256:a", "host:5000/worker@sha256:a"),
        ("worker@sha256:a", "worker@sha256:b", "worker@sha256:a"),
        ("worker:1", "sha256:a", "worker:1"),
        ("worker:1", "docker.io/library/import-2026@sha256:a", "worker:1"),
    ],
)
def test_an_image_is_pinned_only_to_a_digest_that_can_be_pulled(image, image_id, pinned):
    assert _with_digest(image, image_id) == pinned


def by_kueue(reason):
    return kubelet.disrupted(kubelet.ended(9, "preempted"), 8, f"WorkloadEvictedDueTo{reason}", "TerminationTarget")


ENDINGS = {
    "own words": (kubelet.ended(9, "failed", "BadData"), ("failed", "BadData")),
    "no words": (kubelet.ended(9), ("retry", "Killed")),
    "a rank out of memory": (kubelet.ended(9, "retry", container_reason="OOMKilled"), ("retry", "OOMKilled")),
    "own disk limit": (kubelet.ended(9, "preempted") | {"reason": "Evicted"}, ("retry", "Evicted")),
    "node pressure": (
        kubelet.disrupted(kubelet.ended(9) | {"reason": "Evicted"}, 11, "TerminationByKubelet"),
        ("preempted", "Evicted"),
    ),
    "a full node": (
        {
            "phase": "Failed",
            "reason": "Evicted",
            "message": "The node had condition: [DiskPressure]. ",
        },
        ("preempted", "Evicted"),
    ),
    "devices apart": ({"phase": "Failed", "reason": "TopologyAffinityError"}, ("preempted", "TopologyAffinityError")),
    "kueue's timeout": (by_kueue("PodsReadyTimeout"), ("retry", "PodsReadyTimeout")),
    "kueue's limit": (by_kueue("DeactivatedDueToMaximumExecutionTimeExceeded"), ("failed", "Deactivated")),
    "kueue": (by_kueue("Preempted"), ("preempted", "Preempted")),
    "failed before": (kubelet.disrupted(kubelet.ended(9, "retry", "Own"), 10, "Eviction"), ("retry", "Own")),
    "done meanwhile": (kubelet.disrupted(kubelet.ended(9, "done"), 8, "Eviction"), ("done", "")),
    "turned away": ({"phase": "Failed", "reason": "OutOfnvidia.com/gpu"}, ("preempted", "OutOfnvidia.com/gpu")),
    "init container": (
        {"phase": "Failed", "initContainerStatuses": [{"name": "fetch", "state": {"terminated": {"exitCode": 2}}}]},
        ("retry", "InitContainerFailed"),
    ),
}


def read(status):
    pod = pod_of(job_of())
    pod["metadata"] |= METADATA | {"creationTimestamp": format_time(1)}
    return Pod.read(pod | {"spec": {"nodeName": "node"}, "status": status}).worker


@pytest.mark.parametrize("case", ENDINGS)
def test_how_a_pod_ended(case):
    status, expected = ENDINGS[case]
    worker = read(status)
    assert (worker.outcome.ending, worker.outcome.reason) == expected
    assert worker.ended_at is not None


def test_last_words_that_the_kubelet_cut_off_tell_less_but_nothing_false():
    metrics = {f"reward/{number}": 1234.5678 for number in range(120)}
    report = Report(step=1500, total_steps=1500, checkpoint_step=1500, rehearsal=True, metrics=metrics)
    words = Outcome(ending="done", message="Done, at last.", time=9, report=report).model_dump_json()
    status = kubelet.ended(9, "done")
    for containers in range(3, 25):
        status["containerStatuses"][0]["state"]["terminated"]["message"] = words[: 12288 // containers]
        outcome = read(status).outcome
        assert (outcome.ending, outcome.message) == ("done", "Done, at last.")
        assert outcome.report.model_copy(update={"metrics": metrics}) == report
        assert outcome.report.metrics and outcome.report.metrics.items() <= metrics.items()


def test_a_pod_that_is_slow_to_start_is_not_taken_for_frozen():
    states = [kubelet.running(5, ready=False, changed=2), kubelet.frozen(5, since=7), kubelet.on_lost_node(5, since=8)]
    assert [(worker.up, worker.silent_since) for worker in map(read, states)] == [(False, None), (True, 7), (True, 8)]


@pytest.mark.parametrize(
    ("spec", "start"),
    [
        ({"trainer": {"template": {"nodeSelector": {}}}}, "spec.trainer.template.nodeSelector: a pod template holds"),
        ({"trainer": {"template": {"spec": {"containers": [{"name": "main"}]}}}}, "spec.trainer.template.spec.cont"),
        ({"trainer": {"template": {"spec": {"a": "x" * 70000}}}}, "spec.trainer.template: is larger than 64 KiB"),
        ({"storage": {"claimName": "a", "size": "1Gi"}}, "spec.storage.size: claimName is set too"),
        ({"storage": {"size": "50GB"}}, "spec.storage.size: must be a size"),
        ({"storage": {"uri": "s3://user:hunter2@bucket"}}, "spec.storage.uri: must be a URI"),
        ({"env": [{"name": "PORT", "value": 80}]}, "spec.env[0].value: must be text"),
        ({"envFrom": [{"secretRef": "hunter2"}]}, "spec.envFrom[0]: must be `secretRef"),
        ({"accelerator": "gpu"}, "spec.accelerator: must be cpu, or"),
    ],
)
def test_mistakes_in_pod_settings_name_the_field_and_repeat_no_secret(spec, start):
    with pytest.raises(ManifestError) as error:
        parse_job(manifest("job", **spec))
    assert str(error.value).startswith(start)
    assert "hunter2" not in str(error.value)
