"""The CRD, as a real API server takes it."""

import json

import pytest
import yaml

from rljob_api.crd import generated_files
from rljob_api.crd.schema import flat_schema
from rljob_api.kubeyaml import load_documents
from rljob_api.spec import RLJobSpec
from rljob_operator.kube.kinds import JOBS
from tests.operator.harness import ROOT, install_crd
from tests.operator.team import DECOUPLED, Refused, Team, manifest
from tests.support.cluster.waiting import wait_for


@pytest.fixture(scope="module")
def team(api_server):
    """A namespace that no operator watches."""
    install_crd(api_server)
    return Team(api_server, api_server.new_namespace())


def fields(node, path="spec"):
    for name, field in node.get("items", node).get("properties", {}).items():
        yield f"{path}.{name}", field
        yield from fields(field, f"{path}.{name}")


def test_the_generated_files_are_current():
    stale = [name for name, content in generated_files().items() if (ROOT / name).read_text() != content]
    assert not stale, "run `make generate`"


def test_every_field_is_described_and_none_is_filled_in():
    assert [path for path, field in fields(flat_schema(RLJobSpec)) if not field.get("description")] == []
    crd = yaml.safe_load((ROOT / "crds/rljobs.yaml").read_text())
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    assert [path for path, field in fields(spec) if "default" in field] == []
    # `kubectl apply` keeps a copy in an annotation, which holds 256 KiB.
    assert len(json.dumps(crd)) < 128 << 10


def test_kubectl_explain_gives_meaning_and_default(api_server, team):
    # The schema is published a moment after the CRD is established.
    wait_for(lambda: api_server.kubectl("explain", "rljob", check=False).returncode == 0, "the schema")
    words = " ".join(api_server.kubectl("explain", "rljob.spec.backoffLimit").stdout.split())
    assert "Preemptions do not count. Default: 3." in words


def test_every_example_is_stored_as_written(team):
    documents = [each for path in (ROOT / "examples").rglob("*.yaml") for each in load_documents(path.read_text())]
    jobs = [document for document in documents if document.get("kind") == "RLJob"]
    assert jobs
    for job in jobs:
        assert team.request("POST", JOBS, body=job, query="dryRun=All&fieldValidation=Strict")["spec"] == job["spec"]


def test_a_template_keeps_its_labels_and_fields_that_we_do_not_know(team):
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"fromTheFuture": [1]}}
    assert team.submit("kept", trainer={"template": template})["spec"]["trainer"]["template"] == template


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (manifest("x" * 41), "at most 40"),
        (manifest("1st"), "starting with a letter"),
        (manifest("a.b"), "host names"),
        (manifest("", {"generateName": "x" * 36}), "at most 40"),
        (manifest("a", batchSise=3), 'unknown field "spec.batchSise"'),
        (manifest("a", steps="many"), "spec.steps"),
        (manifest("a", steps=1, epochs=1), "Keep one of them"),
        (manifest("a", allocation="d1" * 300), "spec.allocation"),
        (manifest("a", models={"actor": {"path": None}}), "either path"),
        (manifest("a", generation={"replicas": 2}), "needs generation servers"),
        (manifest("a", packages=["--index-url=elsewhere"]), "spec.packages[0]"),
    ],
)
def test_what_cannot_work_is_refused_at_apply(team, job, words):
    with pytest.raises(Refused) as refusal:
        team.create(job)
    assert words in str(refusal.value)


def test_only_what_can_change_during_a_run_may_be_updated(team):
    template = {"spec": {"nodeSelector": {"pool": "a"}}}
    team.submit("fixed", steps=5, trainer={"template": template}, env=[{"name": "A", "value": "1"}], **DECOUPLED)
    team.change("fixed", suspend=True, backoffLimit=9, ttlSecondsAfterFinished=1, generation={"replicas": 5})
    team.change("fixed", suspend=None, generation=None)
    refused = {
        "seed": {"seed": 1},
        "models.actor.path": {"models": {"actor": {"path": "other/model"}}},
        "models.actor.optimizer.beta1": {"models": {"actor": {"optimizer": {"learningRate": 0.1, "beta1": 0.5}}}},
        "models.critic": {"models": {"critic": {"optimizer": {"learningRate": 0.1}}}},
        "algorithm.clipLow": {"algorithm": {"klCoefficient": 0.1, "clipLow": 0.1}},
        "checkpoint.keepBest": {"checkpoint": {"keepBest": "eval/reward"}},
        "rewards": {"rewards": [{"type": "code", "weight": 0.5}]},
        "trainer": {"trainer": {"template": {"spec": {"nodeSelector": {"pool": "b"}}}}},
        "env": {"env": [{"name": "A", "value": "2"}]},
        "generation.weightSync": {"generation": {"weightSync": "storage"}},
    }
    for field, change in refused.items():
        with pytest.raises(Refused, match=rf"spec\.{field}: .*cannot be changed. To fork the run.*resumeFrom"):
            team.change("fixed", **change)


def test_the_steerable_settings_can_be_added_changed_and_removed(team):
    def rewards(weight=None, **more):
        own = {"type": "python", "function": "a:b", "args": {"n": 1}} | more
        return [{"type": "math"}, own | ({} if weight is None else {"weight": weight})]

    critic = {"optimizer": {"beta1": 0.5}}
    team.submit("steered", algorithm={"name": "ppo"}, models={"critic": critic}, rewards=rewards()[1:])
    for number in (1, 2.5, None):
        whole, rate = number and int(number), {"optimizer": {"learningRate": number}}
        change = {"models": {"actor": rate, "critic": rate}, "algorithm": {"klCoefficient": number}, "steps": whole}
        intervals = {"checkpoint": {"everySteps": whole, "everySeconds": whole}, "evaluation": {"everySteps": whole}}
        team.change("steered", rewards=rewards(number), **change, **intervals)
    for other in (rewards(2, function="a:c"), rewards(args={"n": 2}), rewards(name="n"), rewards()[:1], None):
        with pytest.raises(Refused, match=r"spec\.rewards: cannot be changed"):
            team.change("steered", rewards=other)
    with pytest.raises(Refused, match=r"spec\.models\.critic: cannot be changed"):
        team.change("steered", models={"critic": {"optimizer": None}})


def test_autoscale_can_be_added_and_changed_but_not_made_invalid(team):
    team.submit("elastic", allocation="hf.d2m1p1+d1m1p1")
    team.change("elastic", generation={"autoscale": {"maxReplicas": 4}})
    team.change("elastic", generation={"autoscale": {"minReplicas": 4}})
    with pytest.raises(Refused, match="is less than minReplicas"):
        team.change("elastic", generation={"autoscale": {"maxReplicas": 3}})
    team.change("elastic", generation={"autoscale": None})
    team.submit("rigid")
    with pytest.raises(Refused, match="needs generation servers"):
        team.change("rigid", generation={"autoscale": {"maxReplicas": 4}})


def test_a_job_with_no_servers_cannot_be_broken_by_scaling(api_server, team):
    team.submit("shared")
    result = api_server.kubectl("scale", "rljob/shared", "--replicas=2", "-n", team.namespace, check=False)
    assert "needs generation servers" in result.stderr
