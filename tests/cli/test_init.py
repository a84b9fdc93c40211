"""`rljob init`, and how light the command's start is."""

import subprocess
import sys

import pytest

from rljob.starter import STARTERS, starter_manifest
from rljob_api.manifest import load_manifest
from rljob_api.spec.algorithm import SETTINGS
from tests.support.jobs import run_job
from tests.support.manifests import rljob
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("actor"), "gpt2", chat=False)


def test_there_is_a_starter_for_every_algorithm():
    assert set(STARTERS) == set(SETTINGS)


@pytest.mark.parametrize(
    "algorithm", [name if name in ("grpo", "dpo") else pytest.param(name, marks=pytest.mark.slow) for name in STARTERS]
)
def test_each_starter_runs_with_a_tiny_model_in_place_of_the_hubs(algorithm, actor, tmp_path):
    (tmp_path / "starter.yaml").write_text(starter_manifest(algorithm))
    shorter = [] if algorithm == "eval" else ["steps=2"]
    roles = ["actor", "teacher"] if algorithm == "distill" else ["actor"]
    manifest = load_manifest(tmp_path / "starter.yaml", [*(f"models.{role}.path={actor}" for role in roles), *shorter])
    result = run_job(manifest.only_job().spec.as_written(), tmp_path, others=manifest.others)
    assert ("eval/pass@4" if algorithm == "eval" else "loss") in result.metrics[-1]


@pytest.mark.parametrize("algorithm", sorted(set(STARTERS) - {"eval"}))
def test_a_starter_that_trains_outlives_failures_that_a_checkpoint_has_followed(algorithm, tmp_path):
    (tmp_path / "starter.yaml").write_text(starter_manifest(algorithm))
    assert load_manifest(tmp_path / "starter.yaml").only_job().spec.forgive_failures_after_checkpoint


def test_it_prints_or_writes_but_never_overwrites(tmp_path):
    assert rljob("init", "sft").stdout == starter_manifest("sft")
    (tmp_path / "job.yaml").write_text("mine")
    refused = rljob("init", "sft", tmp_path / "job.yaml")
    assert (refused.returncode, (tmp_path / "job.yaml").read_text()) == (1, "mine")
    assert "Did you mean `grpo`?" in rljob("init", "GRPO").stderr


def test_help_and_plan_import_no_cluster_client_and_no_web_server(tmp_path):
    (tmp_path / "job.yaml").write_text(starter_manifest("grpo"))
    for arguments in (["--help"], ["plan", tmp_path / "job.yaml"]):
        command = [sys.executable, "-X", "importtime", "-m", "rljob", *arguments]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        assert not {"kubernetes", "aiohttp", "torch"} & {line.rpartition("|")[2].strip() for line in lines}
