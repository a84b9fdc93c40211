"""What a pod requests of a node, and which nodes it prefers."""

from itertools import accumulate

import pytest
import yaml

from rljob_api.lifecycle import WorkerId
from rljob_api.protocol import ASSIGNMENT_VARIABLE, Assignment
from rljob_api.status import AvoidedNode, Needs, Pinned
from rljob_operator.jobs.config import Config, Profile, Scheduling
from rljob_operator.jobs.objects.pods import choose_image, worker_pod
from rljob_operator.jobs.objects.queues import choose_scheduler
from rljob_operator.kube.kinds import PODS
from tests.operator.harness import CHART
from tests.operator.jobs.test_objects import job_of, main
from tests.operator.team import DECOUPLED, TWO_PODS, Team
from tests.operator.test_chart import render

GIB = 1 << 30
IMAGES = {"hf": "plain", "vllm": "with-vllm", "sglang": "with-sglang"}


def config_of(**worker):
    return Config(
        name="operator", namespace="system", worker={"images": IMAGES, "accelerator": "nvidia.com/gpu"} | worker
    )


def pod_of(job, config, role="trainer", scheduler="none"):
    pinned = Pinned(trainer_image="t", generation_image="g", scheduler=scheduler)
    return worker_pod(job, pinned, WorkerId(role, 0, 2), config)


def requested(pod):
    text = next(each["value"] for each in main(pod)["env"] if each["name"] == ASSIGNMENT_VARIABLE)
    return Assignment.model_validate_json(text).requested


def with_worker(**fields):
    return {"template": {"spec": {"containers": [{"name": "worker", **fields}]}}}


def test_requests_are_derived_only_on_request():
    job = job_of(allocation="d4")
    plain, derived = (pod_of(job, config_of(deriveResources=derives)) for derives in (False, True))
    assert not main(plain)["resources"]["requests"] and not requested(plain)
    assert main(derived)["resources"]["requests"] == {"cpu": "9", "memory": "19456Mi", "ephemeral-storage": "20480Mi"}
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8192Mi"}} in derived["spec"]["volumes"]
    queued = pod_of(job, config_of(deriveResources=True), scheduler="kueue")
    assert set(main(queued)["resources"]["requests"]) == {"cpu", "memory"}


def test_a_large_models_needs_raise_what_no_template_or_profile_has_named():
    job = job_of(generation=with_worker(resources={"limits": {"memory": "1Gi"}}), **DECOUPLED)
    job.status.needs = dict.fromkeys(("trainer", "generation"), Needs(memory=50 * GIB, disk=300 * GIB))
    config = config_of(deriveResources=True, resourcesPerDevice={"requests": {"cpu": 12}})
    trainer, server = (pod_of(job, config, role) for role in ("trainer", "generation"))
    assert main(trainer)["resources"]["requests"] == {"cpu": "12", "memory": "51200Mi", "ephemeral-storage": "307200Mi"}
    assert main(server)["resources"]["requests"] == {"cpu": "12", "ephemeral-storage": "307200Mi"}
    assert requested(trainer) == {"trainer": job.status.needs["trainer"], "generation": Needs(disk=300 * GIB)}


@pytest.mark.parametrize(("staging", "disk"), [("4Gi", "307200Mi"), ("400Gi", "409600Mi")])
def test_the_derived_disk_is_at_least_the_staging_size(staging, disk):
    job = job_of(generation={"stagingSize": staging}, **DECOUPLED)
    job.status.needs = {"trainer": Needs(disk=300 * GIB)}
    assert main(pod_of(job, config_of(deriveResources=True)))["resources"]["requests"]["ephemeral-storage"] == disk


@pytest.mark.parametrize(
    ("spec", "derived"),
    [
        ({"volumes": [{"name": "scratch", "persistentVolumeClaim": {"claimName": "big"}}]}, {"cpu", "memory"}),
        ({"volumes": [{"name": "scratch", "emptyDir": {"medium": "Memory"}}]}, {"cpu", "memory"}),
        ({"resources": {"requests": {"cpu": 4}, "limits": {"memory": "16Gi"}}}, {"ephemeral-storage"}),
    ],
)
def test_nothing_is_derived_that_the_pod_has_in_another_way(spec, derived):
    pod = pod_of(job_of(trainer={"template": {"spec": spec}}), config_of(deriveResources=True))
    assert set(main(pod)["resources"]["requests"]) == derived


def test_images_are_layered_like_the_rest_of_a_pod():
    config = config_of(**with_worker(image="chart"))
    config.profiles["rocm"] = Profile(**with_worker(image="profile"))
    layers = [{}, {"profile": "rocm"}, {"image": "job"}, {"trainer": with_worker(image="template")}]
    images = [choose_image(job_of(**spec), "trainer", config) for spec in accumulate(layers, dict.__or__)]
    assert images == ["chart", "profile", "job", "template"]


@pytest.mark.parametrize("default", ["none", "kueue"])
def test_kueues_label_on_a_job_names_its_queue(default):
    label, scheduling = "kueue.x-k8s.io/queue-name", Scheduling(enabled=["kueue"], default=default, queue="research")
    job, config = job_of(), config_of().model_copy(update={"scheduling": scheduling})
    job.labels[label] = "mine"
    labels = pod_of(job, config, scheduler=choose_scheduler(job, scheduling))["metadata"]["labels"]
    assert (labels[label], labels["kueue.x-k8s.io/pod-group-name"]) == ("mine", job.names.gang(2))


def test_every_term_of_a_users_affinity_excludes_a_barred_node():
    pools = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]} for pool in "xy"]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": pools}}}
    job = job_of(trainer={"template": {"spec": {"affinity": affinity}}})
    job.status.avoided_nodes = [AvoidedNode(name="a", why="", barred=True), AvoidedNode(name="b", why="")]
    not_a, not_b = ({"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": [n]}]} for n in "ab")
    assert pod_of(job, config_of())["spec"]["affinity"]["nodeAffinity"] == {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pool | not_a for pool in pools]},
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": not_b}],
    }
    assert job.spec.trainer.template["spec"]["affinity"] == affinity


@pytest.mark.parametrize("values", sorted((CHART / "profiles").iterdir()), ids=lambda path: path.stem)
def test_one_manifest_makes_valid_pods_under_each_shipped_profile(api_server, namespace, values):
    objects = render(**yaml.safe_load(values.read_text()))
    config = Config.model_validate(yaml.safe_load(objects["ConfigMap", "rljob-operator"]["data"]["config.yaml"]))
    job = job_of(profile="rdma", **TWO_PODS)
    job.status.avoided_nodes = [AvoidedNode(name=name, why="", barred=name < "c") for name in "abcd"]
    pod = pod_of(job, config)
    pod["metadata"] |= {"namespace": namespace, "ownerReferences": []}
    made = Team(api_server, namespace).request("POST", PODS, body=pod, query="dryRun=All&fieldValidation=Strict")

    assert made["status"]["qosClass"] == "Burstable"
    terms = made["spec"]["affinity"]["podAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert [term["podAffinityTerm"]["topologyKey"] for term in terms] == config.worker.topology_keys
    assert terms[0]["podAffinityTerm"]["labelSelector"]["matchLabels"].items() <= made["metadata"]["labels"].items()
