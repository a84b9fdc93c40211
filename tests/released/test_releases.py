"""What each release accepted and wrote still works."""

import copy
import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import yaml

from rljob.folders import FolderSource
from rljob_api.manifest import load_manifest
from tests.operator.test_chart import template
from tests.released.narrowing import crd_narrowings
from tests.released.record import ROOT
from tests.released.surface import surface
from tests.support.jobs import read_rows, run_job, write_rows
from tests.support.manifests import rljob
from tests.support.runs.specs import weights_of
from tests.support.tiny import plain_model

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
CRD = yaml.safe_load((ROOT / "crds/rljobs.yaml").read_text())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture
def folder(release, tmp_path):
    return shutil.copytree(release / "job", tmp_path / "job")


def test_this_version_is_recorded_and_is_the_charts():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "charts/rljob/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert version in [release.name for release in RELEASES]


@each_release
def test_the_crd_drops_and_narrows_nothing(release):
    assert crd_narrowings(yaml.safe_load((release / "rljobs.yaml").read_text()), CRD) == []


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda spec: spec["properties"].pop("seed"), ["spec.seed: dropped"]),
        (lambda spec: spec["properties"]["steps"].update(maximum=9), ["spec.steps: maximum"]),
        (lambda spec: spec["properties"]["files"]["items"].update(minLength=99), ["spec.files: minLength"]),
        (lambda spec: spec["properties"]["image"].update(enum=["a"]), ["spec.image: enum"]),
        (lambda spec: spec["properties"]["seed"].update(description="Default: 1."), ["spec.seed: default"]),
        (lambda spec: spec["required"].append("steps"), ["spec: required"]),
        (lambda spec: spec["x-kubernetes-validations"].append({"fieldPath": ".seed", "rule": "x"}), ["spec: rules"]),
        (lambda spec: spec["x-kubernetes-validations"].append({"fieldPath": ".new", "rule": "x"}), []),
        (lambda spec: spec["x-kubernetes-validations"][-1].update(messageExpression="'spec.suspend'"), ["spec: rules"]),
        (lambda spec: spec["x-kubernetes-validations"][-1].update(rule="x", messageExpression="'spec.new'"), []),
        (lambda spec: spec["properties"]["batchSize"].pop("maximum"), []),
    ],
)
def test_a_narrowing_is_noticed_and_a_widening_is_not(change, found):
    changed = copy.deepcopy(CRD)
    change(changed["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])
    assert crd_narrowings(CRD, changed) == found


@each_release
def test_its_manifests_are_accepted(release):
    assert [job for path in release.glob("manifests/*.yaml") for job in load_manifest(path).jobs]


@each_release
def test_its_chart_values_are_accepted(release):
    assert "kind: Deployment" in template(yaml.safe_load((release / "values.yaml").read_text())).stdout


@each_release
def test_its_commands_flags_and_python_names_exist(release):
    assert set(json.loads((release / "surface.json").read_text())) - set(surface()) == set()


@each_release
def test_its_stopped_job_resumes_and_ends_as_it_did_then(folder):
    before, finished = (read_rows(folder / name / "metrics.jsonl") for name in ("stopped", "finished"))
    result = run_job(json.loads((folder / "job.yaml").read_text())["spec"], folder, "stopped")

    assert result.metrics[:-1] == before != []
    assert result.metrics[-1].keys() >= finished[-1].keys() - {"time/checkpoint"}
    assert result.samples[-1].items() >= read_rows(folder / "finished/samples.jsonl")[-1].items()
    torch.testing.assert_close(weights_of(result.folder), weights_of(folder / "finished"), atol=1e-4, rtol=0)


OWN_ALGORITHM = """
import torch
from rljob_worker.algorithms import Algorithm, Update

class Own(Algorithm):
    def updates(self, batch):
        yield Update("actor", batch, lambda part, outputs: -outputs.logprobs.sum())

    def measure(self, update, outputs):
        with self.stats.scope(name="own"), self.stats.timed(name="measuring"):
            self.stats.mean(name="mean", values=torch.tensor([1.0, 2.0]))
            self.stats.mean("mean", 6, weight=2)
            for record in (self.stats.total, self.stats.minimum, self.stats.maximum):
                record(name=record.__name__, values=[3, 4])
                record(record.__name__, 5)
            self.stats.set(metrics={"rows": self.spec.batch_size, "given": self.settings.args["given"]})
"""


@each_release
def test_an_algorithm_of_its_time_records_metrics_through_self_stats(folder):
    (folder / "own.py").write_text(OWN_ALGORITHM)
    algorithm = {"name": "own:Own", "calls": ["actor_train"], "args": {"given": 7}}
    data = {"train": [{"path": write_rows(folder / "texts.jsonl", [{"text": "some text"}])}]}
    (line,) = run_job({"algorithm": algorithm, "models": {"actor": {"path": "./tiny"}}, "data": data}, folder).metrics

    own = {name.removeprefix("own/"): value for name, value in line.items() if name.startswith("own/")}
    assert own == {"mean": 3.75, "total": 12, "minimum": 3, "maximum": 5, "rows": 8, "given": 7}
    assert "time/own/measuring" in line


@each_release
def test_its_finished_job_opens(folder):
    again = rljob("run", folder / "job.yaml", "--output", folder / "finished", check=True)
    assert "has already finished" in again.stdout
    assert plain_model(folder / "finished/model").config.model_type == "llama"
    source = FolderSource([folder])
    job = source.job("job", "finished")
    assert job["status"]["phase"] == "Succeeded" and source.samples(job, None)["step"] == 3
