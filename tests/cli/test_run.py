"""`rljob run` as its user meets it."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from rljob.local.devices import Devices
from rljob.local.surroundings import environment, working_directory
from rljob_api.errors import ManifestError, UserError
from rljob_api.lifecycle import WorkerId
from rljob_api.manifest import load_manifest
from rljob_api.plan import make_plan
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import manifest_of, read_rows, start_job, write_manifest
from tests.support.manifests import rljob
from tests.support.runs.specs import (
    GRPO,
    SFT,
    assert_no_process_left,
    checkpoints_of,
    kubernetes_object,
    release,
    weights_of,
)


def test_it_trains_shows_samples_and_then_says_that_it_has_finished(folder):
    code = (folder / "puppet.py").read_text()
    (folder / "puppet.py").write_text("the ConfigMap's file is the one that counts")
    (folder / "json.py").write_text("raise SystemExit('a library was shadowed')")
    files = kubernetes_object("ConfigMap", "code", data={"puppet.py": code})
    path = write_manifest(folder, GRPO | {"steps": 2, "files": ["code"]}, files)
    (elsewhere := folder / "else where").mkdir()
    before = sorted(folder.iterdir())

    first = rljob("run", path, cwd=elsewhere)
    again = rljob("run", path, cwd=elsewhere)
    changed = rljob("run", path, "--set", "batchSize=2", cwd=elsewhere)

    assert (first.returncode, first.stderr) == (0, "")
    for text in ("step 1/2  reward", "step 2/2  reward", "Before training", "After training"):
        assert text in first.stdout
    assert first.stdout.endswith("Model: outputs/test/model\n")
    assert sorted(folder.iterdir()) == before
    assert (folder / "puppet.py").read_text().startswith("the ConfigMap's")
    assert again.returncode == 0
    assert "has already finished" in again.stdout
    assert changed.returncode == 2
    assert "spec.batchSize (was 3)" in changed.stderr
    assert len(read_rows(elsewhere / "outputs/test/metrics.jsonl")) == 2


def test_ctrl_c_checkpoints_and_only_how_it_runs_may_change_before_it_resumes(folder, run, capsys):
    spec, log = SFT | {"checkpoint": {"everySteps": 100}}, folder / "outputs/test/logs/trainer-0.log"
    script = f"os.kill({os.getpid()}, 2)\nwhile 'asked to stop' not in open({str(log)!r}).read(): time.sleep(0.05)"
    (folder / "once-at-2").write_text(script)

    with pytest.raises(SystemExit, match="130"):
        run(spec)
    assert "resumes from step 2" in capsys.readouterr().out
    with pytest.raises(ManifestError, match=r"an unfinished run with other settings: spec\.seed\.\n.*resumeFrom"):
        run(spec, overrides=["seed=1"])
    printed = run(spec, overrides=["maxTokensPerMicroBatch=64", "backoffLimit=2"])

    assert printed.startswith("Resuming test")
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("step")] == ["3/6", "4/6", "5/6", "6/6"]


def test_jobs_run_in_the_order_that_from_job_gives_and_find_earlier_runs(folder, run):
    def follower(name, of):
        frozen = {"fromJob": of, "optimizer": {"learningRate": 0.0}}
        return manifest_of(SFT | {"steps": 1, "models": {"actor": frozen}}, name)

    run(follower("second", of="first"), manifest_of(SFT | {"steps": 1}, "first"), output="runs")
    run(follower("third", of="second"), output="runs/any name [1]")

    torch.testing.assert_close(weights_of(folder / "runs/any name [1]"), weights_of(folder / "runs/first"))
    with pytest.raises(ManifestError, match=r"spec\.models\.actor\.fromJob: absent is not among the jobs"):
        run(follower("fourth", of="absent"))
    with pytest.raises(ManifestError, match="wait for each other"):
        run(follower("hen", of="egg"), follower("egg", of="hen"))


def test_a_mended_manifest_may_reuse_the_folder_of_a_run_that_never_trained(folder, run):
    (folder / "empty").mkdir()
    with pytest.raises(ManifestError, match=r"spec\.models\.actor\.path: \./empty has no config\.json"):
        run(SFT, overrides=["models.actor.path=./empty"], output="out")

    printed = run(SFT, overrides=["rehearsal=true"], output="out")

    assert "This was a rehearsal" in printed
    assert "This is a rehearsal" in (folder / "out/rljob.json").read_text()
    assert (folder / "out/REHEARSAL.txt").exists()


def test_two_runs_never_share_a_folder(folder, run):
    with start_job(SFT, folder), pytest.raises(UserError, match="Another `rljob run` is writing"):
        run(SFT, output="output")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train[0].path=absent.jsonl", r"spec.data.train\[0\].path"),
        ("models.actor.path=./absent", "spec.models.actor.path"),
        ("suspend=true", "spec.suspend"),
        ("allocation=d512", "spec.allocation: takes 512 devices"),
        ("files=[escaping]", "is no file name"),
        ("envFrom=[{secretRef: {name: garbled}}]", "is not base64"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_made(folder, run, override, message):
    escaping = kubernetes_object("ConfigMap", "escaping", data={"../up": ""})
    with pytest.raises(ManifestError, match=message):
        run(SFT, escaping, kubernetes_object("Secret", "garbled", data={"A": "plain text!"}), overrides=[override])
    assert not (folder / "outputs").exists()


def test_config_maps_lie_over_the_folder_and_relative_paths_still_lead_out_of_it(folder):
    files = kubernetes_object("ConfigMap", "files", data={"a.txt": "é"}, binaryData={"b.bin": "AP8="})
    manifest = load_manifest(write_manifest(folder / "jobs", SFT | {"files": ["files", "on-the-cluster"]}, files))
    with working_directory(manifest, manifest.jobs[0]) as directory:
        assert [(directory / name).read_bytes() for name in ("a.txt", "b.bin")] == ["é".encode(), b"\0\xff"]
        assert (directory / "job.yaml").is_file()
        assert (directory / "../rows.jsonl").samefile(folder / "rows.jsonl")
    assert not directory.exists()
    assert os.listdir(folder / "jobs") == ["job.yaml"]
    assert (folder / "rows.jsonl").exists()


def test_variables_come_from_the_manifest_as_they_would_in_a_pod(folder):
    secret = kubernetes_object("Secret", "keys", data={"A": "YQ==", "B": "Yg=="}, stringData={"B": "newer"})
    env_from = [{"secretRef": {"name": "keys"}, "prefix": "MY_"}, {"secretRef": {"name": "hf-token"}}]
    env = [
        {"name": "C", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "A"}}},
        {"name": "D", "value": "$(C) $$(C) $(UNSET) `id`"},
    ]
    manifest = load_manifest(write_manifest(folder, SFT | {"env": env, "envFrom": env_from}, secret))
    variables, (note,) = environment(manifest, manifest.jobs[0])
    assert variables == {"MY_A": "a", "MY_B": "newer", "C": "a", "D": "a $(C) $(UNSET) `id`"}
    assert "Secret hf-token" in note


def test_each_worker_gets_gpus_of_its_own(folder):
    spec = GRPO | {"accelerator": None, "allocation": "hf.d2m2p1+d2m1p1", "trainer": {"devicesPerPod": 1}}
    spec = load_manifest(write_manifest(folder, spec)).jobs[0].spec
    devices = Devices.find(spec, make_plan(spec), list("abcdefg"))
    workers = [WorkerId(role, number, 0) for role in ("trainer", "generation") for number in (0, 1)]
    assert ["".join(devices.gpus_of(worker)) for worker in workers] == ["a", "b", "cd", "ef"]
    with pytest.raises(ManifestError, match="takes 6 devices, and this machine has 2 GPUs"):
        Devices.find(spec, make_plan(spec), list("ab"))


@pytest.mark.slow
def test_on_a_terminal_it_survives_sigkill_and_two_ctrl_cs_and_leaves_no_process(folder):
    command = [sys.executable, "-m", "rljob", "run", write_manifest(folder, GRPO | {"allocation": "d2"})]
    options = {"cwd": folder, "start_new_session": True, "env": os.environ | {"TERM": "xterm"}}
    output, holding = folder / "outputs/test", folder / "holding"

    def start_and_hold(step):
        (folder / "hold").write_text(str(step))
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        wait_for(lambda: holding.exists() and holding.read_text() == str(step), f"step {step}", 600)
        return process

    with start_and_hold(3) as killed:
        killed.kill()
    assert_no_process_left(folder)

    with start_and_hold(5) as interrupted:
        os.killpg(interrupted.pid, signal.SIGINT)
        assert any("Press Ctrl-C again" in line for line in interrupted.stdout)
        os.killpg(interrupted.pid, signal.SIGINT)
        assert interrupted.wait() == 130
    assert_no_process_left(folder)
    assert checkpoints_of(output)

    release(folder)
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stdout=terminal, **options) as last, open(screen, "rb", buffering=0) as reader:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := reader.read(4096):
                shown += chunk
    assert last.returncode == 0
    assert "━".encode() in shown
    assert b"step 6/6" in shown
    assert [line["step"] for line in read_rows(output / "metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
