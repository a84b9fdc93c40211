"""The chart's values and roles."""

import pytest
import yaml

from rljob_operator.jobs.config import Config
from rljob_operator.kube.kinds import Kind
from tests.operator.harness import CHART
from tests.operator.team import Team
from tests.support.cluster.client import run
from tests.support.cluster.programs import program

REVIEWS = Kind("authorization.k8s.io/v1", "subjectaccessreviews")


def template(values, **options):
    return run(program("helm"), "template", "rljob", CHART, "-f-", input=yaml.safe_dump(values), **options)


def render(**values):
    objects = filter(None, yaml.load_all(template(values).stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def test_values_reach_the_operator():
    objects = render(
        imageRegistry="registry.example/ml/",
        logFormat="json",
        worker={"vllmImage": {"tag": "new"}, "podSecurityContext": {"runAsUser": None}},
        networkPolicy={"enabled": False, "scrapers": None},
        scheduling={"enabled": None},
        rbac={"aggregate": True},
    )
    config = Config.model_validate(yaml.safe_load(objects["ConfigMap", "rljob-operator"]["data"]["config.yaml"]))
    assert config.worker.images["vllm"] == "registry.example/ml/rljob-worker-vllm:new"
    assert (config.log_format, config.network_policy.enabled) == ("json", False)
    assert "runAsUser" not in config.worker.pod_security_context
    (container,) = objects["Deployment", "rljob-operator"]["spec"]["template"]["spec"]["containers"]
    assert container["image"].startswith("registry.example/ml/rljob-operator:")
    labels = objects["ClusterRole", "rljob-editor"]["metadata"]["labels"]
    assert [name.rpartition("-")[2] for name in labels if "aggregate" in name] == ["edit", "admin"]


def test_by_default_no_role_is_aggregated_and_the_crd_is_upgraded_and_kept():
    objects = render()
    assert "aggregate-to" not in str([each["metadata"] for each in objects.values()])
    crd = objects["CustomResourceDefinition", "rljobs.rljob.dev"]
    assert crd["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert crd["spec"] == yaml.safe_load((CHART.parents[1] / "crds/rljobs.yaml").read_text())["spec"]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"worker": {"acelerator": "cpu"}}, "acelerator"),
        ({"profiles": {"a": {"resourcesPerDevice": {"requests": {"memory": "8GB"}}}}}, "8GB"),
        ({"scheduling": {"default": "kueue"}}, "scheduling.enabled"),
        ({"worker": {"topologyKeys": [""]}}, "topologyKeys"),
        ({"worker": {"resourcesPerDevice": {"requests": {"cpu": -1}}}}, "cpu"),
        ({"worker": {"image": {"repository": "ml/worker:1.0"}}}, "has a tag"),
        ({"imageRegistry": "https://registry.example"}, "imageRegistry"),
    ],
)
def test_bad_values_are_refused(values, words):
    result = template(values, check=False)
    assert result.returncode and words in result.stderr


def may(api_server, user, verb, resource, namespace, name=""):
    resource, _, subresource = resource.partition("/")
    group = "rljob.dev" if resource == "rljobs" else ""
    attributes = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    attributes |= {"namespace": namespace, "name": name}
    body = {"spec": {"user": user, "resourceAttributes": attributes}}
    return Team(api_server, None).request("POST", REVIEWS, body=body)["status"]["allowed"]


def test_a_confined_operator_reads_no_secret_but_its_own_and_nothing_elsewhere(api_server, operator, team):
    release = operator.release
    user = f"system:serviceaccount:{release.namespace}:{release.account}"
    assert "PodSecurity" not in release.installed.stderr
    assert may(api_server, user, "create", "pods", team.namespace)
    assert may(api_server, user, "get", "secrets", release.namespace, release.account)
    for denied in [
        ("get", "secrets", team.namespace),
        ("list", "secrets", team.namespace),
        ("get", "secrets", release.namespace, "another"),
        ("patch", "rljobs", team.namespace),
        ("create", "pods/exec", team.namespace),
        ("list", "pods", "default"),
        ("list", "rljobs", ""),
    ]:
        assert not may(api_server, user, *denied), denied


def test_a_viewer_only_reads_and_an_editor_also_scales(api_server, operator, team):
    for role in ("viewer", "editor"):
        binding = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": role}}
        role_reference = {"kind": "ClusterRole", "name": f"{operator.release.name}-{role}"}
        team.create(binding | {"roleRef": role_reference, "subjects": [{"kind": "User", "name": role}]})
    asks = [("list", "rljobs"), ("create", "rljobs"), ("patch", "rljobs/scale"), ("update", "rljobs/status")]
    assert [may(api_server, "viewer", *ask, team.namespace) for ask in asks] == [True, False, False, False]
    assert [may(api_server, "editor", *ask, team.namespace) for ask in asks] == [True, True, True, False]
