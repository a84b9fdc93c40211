"""Sweeps and large local files, against the real API server and operator, with an editor's rights."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import fsspec
import pytest

from rljob import Client, UserError
from rljob.client import client as client_module
from rljob.client.packing import MAX_PACKED_BYTES
from rljob_api.bundle import UPLOADING_LABEL
from rljob_operator.kube.kinds import CLAIMS, CONFIG_MAPS, JOBS, PODS
from tests.cli.cluster.test_commands import _use_kubeconfig, command, kubeconfig  # noqa: F401 (fixtures)
from tests.operator.team import manifest
from tests.output.test_object_storage import bucket  # noqa: F401 (a fixture)
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import read_rows, write_manifest


@contextmanager
def sweeping(*arguments):
    words = [sys.executable, "-m", "rljob", "sweep", "--cluster", *arguments]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_sweep_submits_a_few_at_a_time_goes_on_after_ctrl_c_and_ends_with_its_table(team, tmp_path):
    def submitted(count):
        def names():
            jobs = team.request("GET", JOBS, query="labelSelector=rljob.dev/sweep=few")["items"]
            assert len(jobs) <= count
            return len(jobs) == count and {job["spec"]["seed"]: job["metadata"]["name"] for job in jobs}

        return wait_for(names, f"{count} jobs", timeout=300)

    def end(name, *outcome, **options):
        team.until_pods(name, "trainer-0-0")
        team.run(f"{name}-trainer-0-0")
        team.end(f"{name}-trainer-0-0", *outcome, **options)

    (tmp_path / "rows.jsonl").write_text('{"prompt": "one"}\n')
    arguments = (
        write_manifest(tmp_path, manifest("job")),
        "--name=few",
        "--set=seed=1,2,3,4",
        "--parallel=2",
    )
    assert len(command("sweep", "--cluster", *arguments, "--dry-run").splitlines()) == 5
    assert not Client().jobs("rljob.dev/sweep=few")
    with sweeping(*arguments) as process:
        end(submitted(2)[1], "done", step=5)
        uid = team.request("GET", JOBS, submitted(3)[2])["metadata"]["uid"]
        process.send_signal(signal.SIGINT)
        assert "The same command submits the rest" in process.stdout.read()
    with sweeping(*arguments) as process:
        names = submitted(3)
        next(line for line in process.stdout if names[3] in line)
        end(submitted(3)[2], "failed", "InvalidData", "line 3 is bad")
        for seed in (3, 4):
            end(submitted(4)[seed], "done", step=5)
        printed = process.stdout.read()
        assert process.wait() == 1
    assert team.request("GET", JOBS, names[2])["metadata"]["uid"] == uid
    table = printed[printed.index("NAME") :]
    assert [line.split()[1:3] for line in table.splitlines()[:5]] == [
        ["seed", "PHASE"],
        *([seed, "Succeeded"] for seed in "134"),
        ["2", "Failed"],
    ]
    assert "line 3 is bad" in table and f"#/compare?sweep=few&namespace={team.namespace}" in table
    assert table.startswith(command("compare", "--cluster", "--sweep=few"))
    with pytest.raises(UserError, match="has finished, with other values of"):
        command("sweep", "--cluster", *arguments, "--set=models.actor.optimizer.learningRate=0.5")


def test_a_job_waits_for_its_upload_also_when_that_was_cut_short(team, tmp_path, monkeypatch):
    """The copying itself takes a kubelet: see tests/e2e/test_bundles.py."""
    (tmp_path / "rows.jsonl").write_bytes(b"\n" * MAX_PACKED_BYTES)
    path, uploads = write_manifest(tmp_path, manifest("large")), []

    def upload(kube, job, archive):
        uploads.append(job)
        if len(uploads) == 1:
            raise UserError("cut short")

    monkeypatch.setattr(client_module, "upload_to_claim", upload)
    with pytest.raises(UserError, match="cut short"):
        Client().submit(path)
    team.until("large", reason="WaitingForUpload")
    (claim,) = team.objects(CLAIMS, "large")
    pod = json.loads(team.request("GET", CONFIG_MAPS, f"{claim}-upload")["data"]["pod.json"])
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim
    team.request("POST", PODS, body=pod, query="dryRun=All&fieldValidation=Strict")  # at the restricted level
    assert not team.objects(PODS, "large")

    assert UPLOADING_LABEL not in Client().submit(path).manifest["metadata"].get("labels", {})
    trainer = team.until_pods("large", "trainer-0-0")["trainer-0-0"]["spec"]
    assert trainer["securityContext"] == pod["spec"]["securityContext"]
    Client().submit(path)
    assert len(uploads) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("bucket")
def test_a_sweep_carries_a_local_model_through_a_bucket_once(pods, project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    shutil.copytree(read_rows(project / "job.yaml")[0]["spec"]["models"]["actor"]["path"], tmp_path / "model")
    (tmp_path / "data/padding.bin").write_bytes(os.urandom(MAX_PACKED_BYTES))
    fixed = ["models.actor.path=./model", "data.train=[{path: data}]", "steps=2", "storage.uri=s3://runs/swept"]
    with sweeping(tmp_path / "job.yaml", "--set=seed=1,2", *(f"--set={each}" for each in fixed)) as process:
        pods.until(lambda: process.poll() is not None, "the sweep to end")
        printed = process.stdout.read()
    assert process.returncode == 0, printed
    assert printed.count("Copying") == 1
    storage = fsspec.filesystem("s3", skip_instance_cache=True)
    assert len(storage.find("runs/swept/bundles")) == 1
    for job in Client().jobs("rljob.dev/sweep=markup-sweep"):
        last = json.loads(storage.cat(f"{job.status.output_uri}/metrics.jsonl").splitlines()[-1])
        row = next(line for line in printed[printed.index("NAME") :].splitlines() if line.startswith(job.name))
        assert row.split()[2:5] == ["Succeeded", "2/2", f"{last['reward']:.4g}"]
