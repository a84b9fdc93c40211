"""What `rljob submit` carries when single small files will not do, and what a trainer finds afterwards."""

import os
import shutil
import subprocess
from contextlib import chdir
from types import SimpleNamespace

import pytest

from rljob.client.packing import MAX_PACKED_BYTES, pack
from rljob.client.upload import RECEIVE
from rljob_api.bundle import bundle_path
from rljob_api.errors import UserError
from rljob_api.manifest import load_manifest
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.supervisor.bundle import enter_bundle
from tests.algorithms.toy import without_costs
from tests.cli.test_packing import lay_out, packed
from tests.operator.pods import files_of
from tests.support.jobs import run_job, write_manifest
from tests.support.manifests import grpo_with

LARGE = {"rows.jsonl": b"\n" * MAX_PACKED_BYTES}, "data.train=[{path: rows.jsonl}]"
MCP = "agent.tools=[{{type: mcp, command: {}}}]".format


def store(archive, storage):
    (storage / "bundles").mkdir(parents=True)
    (storage / bundle_path(archive.digest)).write_bytes(b"".join(archive.chunks()))


def unpacked(found, pod):
    """The trainer's working directory."""
    if found.archive and not (pod / "bundles").exists():
        store(found.archive, pod)
    pod.mkdir(exist_ok=True)
    with chdir(lay_out(pod / "work", files_of(found.config_map or {}))):
        enter_bundle(found.job["spec"]["bundle"], SimpleNamespace(scratch=pod, output=f"{pod}/job"), Reporter())
        return pod / os.getcwd()


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("override", "carried", "left"),
    [
        ("data.train=[{path: data}]", "data/a.jsonl data/more/notes.txt", "data/.env other.jsonl"),
        ("data.train=[{path: .}]", "a.jsonl", "secret.txt"),
        ("seed=0", "some/model/config.json some/model/a.safetensors", "some/model/checkpoint-5/a.bin"),
        ("hooks.afterStep=lib.a:f", "lib/__init__.py lib/a.py lib/deep/words.txt", "lib/__pycache__/a.pyc other.py"),
        ("hooks.afterStep=imports_lib:f", "imports_lib.py lib/deep/a.py", "other.py"),
        (MCP("[python, tools/imports_lib.py, --index=docs]"), "tools/imports_lib.py tools/lib.py docs/a", "tools/b.py"),
        (MCP("[python, -m, server]"), "server/__init__.py server/__main__.py", "other.py"),
        ("agent.environments=[{type: verifiers, id: me/My-Tasks@1}]", "my_tasks.py", "other.py"),
        ("packages=['./mine[all]', sympy]", "mine/pyproject.toml mine/src/a.py", "mine/venv/pyvenv.cfg sympy/a.py"),
    ],
    ids=["folder", "own folder", "model", "package", "bare package", "script", "module", "task set", "project"],
)
def test_what_the_job_needs_arrives_in_its_place_and_nothing_else(tmp_path, override, carried, left):
    files = {name: "import lib" if "imports_lib" in name else "{}" for name in f"{carried} {left}".split()}
    found = packed(tmp_path / "here", files, override)
    assert files_in(unpacked(found, tmp_path / "pod")) == set(carried.split())
    assert {key: found.job["spec"][key] for key in grpo_with(override)["spec"]} == grpo_with(override)["spec"]


def test_paths_that_lead_out_of_the_folder_links_and_what_is_included_work_in_the_pod(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    lay_out(tmp_path / "home/model", {"config.json": b"{}"})
    data = lay_out(tmp_path / "data", {"a.jsonl": b"rows"})
    (data / "linked.txt").symlink_to(tmp_path / "home/model/config.json")
    here = lay_out(tmp_path / "here", {})
    scripts = lay_out(here / "scripts", {"run.sh": b"#!/bin/sh\necho ran"})
    (scripts / "run.sh").chmod(0o700)
    (scripts / "circle").symlink_to(scripts)
    manifest = load_manifest(
        write_manifest(here, grpo_with("data.train=[{path: ../data}]", "models.actor.path=~/model"))
    )
    found = pack(manifest, manifest.only_job(), [scripts])
    there = unpacked(found, tmp_path / "pod")
    assert files_in(there / "../data") == {"a.jsonl", "linked.txt"}
    assert (there / found.job["spec"]["models"]["actor"]["path"] / "config.json").read_text() == "{}"
    assert subprocess.check_output(["scripts/run.sh"], cwd=there) == b"ran\n"


def test_the_digest_follows_the_content_alone_and_nothing_else_is_ever_unpacked(tmp_path):
    found = packed(tmp_path / "here", *LARGE)
    assert found.config_map is None
    assert packed(tmp_path / "copy", *LARGE).job == found.job
    store(found.archive, tmp_path / "pod")
    stored = tmp_path / "pod" / bundle_path(found.archive.digest)
    stored.write_bytes(stored.read_bytes().replace(b"\n\n", b"\n ", 1))
    with pytest.raises(UserError, match="is damaged: its checksum differs"):
        unpacked(found, tmp_path / "pod")
    stored.unlink()
    with pytest.raises(UserError, match="is gone"):
        unpacked(found, tmp_path / "pod")
    (tmp_path / "here/rows.jsonl").write_bytes(b" " * MAX_PACKED_BYTES)
    with pytest.raises(UserError, match="changed while"):
        list(found.archive.chunks())


def test_the_pods_script_keeps_only_a_whole_archive(tmp_path):
    archive = packed(tmp_path / "here", *LARGE).archive
    content, target = b"".join(archive.chunks()), tmp_path / "claim" / bundle_path(archive.digest)
    command = ["sh", "-c", RECEIVE, "sh", target, str(archive.size), archive.digest]
    assert subprocess.run(command, input=content[:-1], capture_output=True).returncode
    assert not files_in(tmp_path / "claim")
    subprocess.run(command, input=content, check=True)
    assert target.read_bytes() == content


@pytest.mark.slow
def test_a_bundled_job_trains_elsewhere_exactly_as_it_does_in_its_folder(tmp_path, model):
    files = {
        "data/train.jsonl": '{"prompt": "naïve"}\n{"prompt": "two"}\n' + "\n" * MAX_PACKED_BYTES,
        "data/test.jsonl": '{"prompt": "held out"}\n',
        "scores/__init__.py": "from .sizes import long\n",
        "scores/sizes.py": "def long(completions, **_):\n"
        "    return [len(text) * int(open('scores/factor').read()) for text in completions]\n",
        "scores/factor": "3",
    }
    overrides = [
        "models.actor.path=./model",
        "data={train: [{path: data}], eval: [{path: data}]}",
        "rewards=[{type: python, function: 'scores:long'}]",
        "sampling.maxNewTokens=3",
    ]
    shutil.copytree(model, tmp_path / "here/model")
    found = packed(tmp_path / "here", files, *overrides)
    store(found.archive, tmp_path / "there")
    here = run_job(grpo_with(*overrides)["spec"], tmp_path / "here")
    shutil.rmtree(tmp_path / "here/scores")
    there = run_job(found.job["spec"], tmp_path / "there")
    assert (without_costs(there.metrics), there.samples) == (without_costs(here.metrics), here.samples)
    assert all(line["reward"] == 3 * len(line["completion"]) for line in there.samples)


@pytest.mark.slow
def test_an_included_output_folder_is_gone_on_from(tmp_path, model):
    overrides = [f"models.actor.path={model}", "data.train=[{path: rows.jsonl}]", "sampling.maxNewTokens=3"]
    here = lay_out(tmp_path / "here", {"rows.jsonl": b'{"prompt": "one", "answer": "1"}\n'})
    first = run_job(grpo_with(*overrides, "steps=1", "checkpoint.everySteps=1")["spec"], here, "first")
    manifest = load_manifest(write_manifest(here, grpo_with(*overrides, "steps=2", "resumeFrom.path=./first")))
    found = pack(manifest, manifest.only_job(), [here / "first"])
    there = unpacked(found, tmp_path / "pod")
    shutil.rmtree(here / "first/checkpoints")
    spec = {key: value for key, value in found.job["spec"].items() if key not in ("bundle", "files")}
    second = run_job(spec, there)
    assert [line["step"] for line in second.metrics] == [1, 2] and second.metrics[0] == first.metrics[0]
