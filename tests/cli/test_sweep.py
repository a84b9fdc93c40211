"""Sweeps on this machine, and the flags of `rljob run` that go with them."""

import json
import os
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rljob.local import devices
from rljob.local.command import run_manifest
from rljob.main import app
from rljob.sweeps.grid import make_sweep
from rljob.sweeps.here import sweep_here
from rljob_api.errors import ManifestError, UserError
from rljob_api.lifecycle.edits import UNUSED_EDIT
from rljob_api.manifest import load_manifest
from tests.operator.dashboard.servers import write_folder
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import ForkedWorker, Result, manifest_of, read_rows, run_job, write_manifest
from tests.support.manifests import rljob
from tests.support.runs.specs import GRPO, SFT, assert_same_run, release

SHORT = SFT | {"steps": 1}
CHAIN = [manifest_of(SHORT, "first"), manifest_of(SHORT | {"models": {"actor": {"fromJob": "first"}}}, "last")]


@pytest.fixture(autouse=True)
def _in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def uid_of(output):
    return json.loads((output / "job.json").read_text())["uid"]


def test_overwrite_removes_only_what_the_same_job_wrote(folder):
    def run(spec, name="test"):
        manifest = load_manifest(write_manifest(folder, manifest_of(spec, name)))
        run_manifest(manifest, ".", starter=ForkedWorker, overwrite=True)

    own = ["notes.txt", "logs/mine.log", "evaluation/score.py"]
    for name in [*own, "evaluation/step-9.jsonl"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    run(SHORT)
    first = uid_of(folder)
    assert (folder / "evaluation/step-9.jsonl").exists()  # no run had been there
    for spec, name, words in [
        (SHORT, "other", "is the output of test"),
        (SHORT | {"models": {"actor": {"path": "./model"}}}, "test", "spec.models.actor.path reads"),
        (SHORT | {"resumeFrom": {"path": "."}}, "test", "spec.resumeFrom.path reads"),
    ]:
        with pytest.raises(UserError, match=words):
            run(spec, name)
    assert uid_of(folder) == first and (folder / "model/config.json").exists()

    run(SHORT | {"batchSize": 2})
    assert uid_of(folder) != first and len(read_rows(folder / "metrics.jsonl")) == 1
    assert [(folder / name).read_text() for name in own] == ["mine"] * 3
    assert not (folder / "evaluation/step-9.jsonl").exists()


def test_plan_and_run_refuse_what_job_and_name_cannot_mean(folder):
    def command(*words):
        return CliRunner().invoke(
            app, [words[0], str(write_manifest(folder, *CHAIN)), *words[1:]], catch_exceptions=False
        )

    assert len(command("plan", "--json", "--job=last").stdout.splitlines()) == 1
    assert len(command("sweep", "--set=last:seed=1,2", "--dry-run").stdout.split("\n\n")[1].splitlines()) == 3
    for words, error in [
        (["plan", "--job=lost"], "Did you mean `last`"),
        (["run", "--name=new"], "Choose one of them with --job"),
        (["run", "--job=last", "--name=first"], "another RLJob"),
        (["run", "--job=last", "--name=1e3"], "metadata.name"),
        (["run", "--job=last"], "holds no finished run of it"),
        (["sweep", "--set=first:models.actor.path=./absent,./gone", "--dry-run"], "does not exist"),
        (["sweep", "--set=seed=1,2", "--cluster", "--overwrite"], "for a sweep on this machine"),
    ]:
        with pytest.raises(ManifestError, match=error):
            command(*words)
    assert not (folder / "outputs").exists()


@pytest.mark.slow
def test_one_job_of_a_chain_runs_where_the_whole_chain_would_put_it(folder):
    path = write_manifest(folder, *CHAIN)
    run_manifest(load_manifest(path), "runs", starter=ForkedWorker, only="first")
    assert os.listdir("runs") == ["first"]
    result = rljob("run", path, "-o", "runs", "--job=last", "--name=again", "--set=last:steps=2")
    assert result.returncode == 0, result.stderr
    assert sorted(os.listdir("runs")) == ["again", "first"]
    assert len(read_rows(folder / "runs/again/metrics.jsonl")) == 2


@pytest.mark.slow
def test_an_interrupted_sweep_goes_on_and_its_runs_equal_lone_ones(folder, capsys):
    path, runs = write_manifest(folder, SFT), folder / "outputs/test-sweep"
    (folder / "hold").write_text("4")
    words = [sys.executable, "-m", "rljob", "sweep", path, "--set=seed=1,2", "--parallel=1"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        wait_for(lambda: (folder / "holding").exists() or process.poll(), "step 4", timeout=600)
        process.send_signal(signal.SIGINT)
        next(line for line in process.stdout if "Stopping after a checkpoint" in line)
        release(folder)
        assert "The same command goes on" in process.stdout.read()
    assert process.returncode == 130
    (begun,) = runs.iterdir()
    uid, sweep = uid_of(begun), make_sweep(path, ["seed=1,2"])

    sweep_here(sweep, None, 2, starter=ForkedWorker)
    assert uid_of(begun) == uid
    for job in sweep.jobs:
        lone = run_job(SFT | {"seed": job.spec.seed}, folder, f"lone-{job.spec.seed}")
        assert_same_run(Result(None, runs / job.name), lone)

    # Finished runs are not started, and one with other settings is not passed off as this sweep's.
    sweep_here(sweep, None, 2, starter=None)
    capsys.readouterr()
    with pytest.raises(UserError, match="2 of the 2 runs failed"):
        sweep_here(make_sweep(write_manifest(folder, SFT), ["seed=1,2", "batchSize=2"]), None, 2, starter=None)
    printed = capsys.readouterr().out
    assert "other settings" in printed and "Succeeded" not in printed


@pytest.mark.slow
def test_runs_of_a_chain_wait_for_their_source_and_fail_with_it(folder, capsys):
    (folder / "broken.py").write_text("def before_step(step):\n    raise ValueError('no')\n")
    sweep = make_sweep(write_manifest(folder, *CHAIN), ["first:hooks.beforeStep=broken:before_step,puppet:before_step"])
    with pytest.raises(UserError, match="2 of the 4 runs failed"):
        sweep_here(sweep, None, 4, starter=ForkedWorker)
    printed = capsys.readouterr().out
    assert f"{sweep.jobs[2].name}: DependencyFailed" in printed
    assert printed.count("NAME ") == 2 and printed.endswith("sweep=last-sweep&stage=last\n")
    assert (folder / "outputs/last-sweep" / sweep.jobs[3].name / "model/config.json").exists()


def test_runs_at_the_same_time_never_share_a_gpu(folder, monkeypatch):
    """There are none here, so each worker is a process that fails at once."""
    monkeypatch.setattr(devices, "_visible_gpus", lambda: list("abcde"))
    started = []

    def start(variables, directory, log):
        started.append(variables["CUDA_VISIBLE_DEVICES"])
        return subprocess.Popen(["sleep", "0.3"])

    path = write_manifest(folder, SHORT | {"allocation": "d2", "accelerator": "nvidia.com/gpu"})
    with pytest.raises(UserError, match="3 of the 3 runs failed"):
        sweep_here(make_sweep(path, ["seed=1,2,3"]), None, 3, starter=start)
    assert started[:2] == ["a,b", "c,d"] and started[2] in started[:2]


@pytest.mark.slow
def test_pass_at_k_goes_by_the_reward_that_it_names_and_is_shown(folder, run):
    (folder / "marks.py").write_text(
        "def right(prompts, **_):\n"
        "    if 'say 1' in str(prompts[0]):\n"
        "        raise ValueError('no')\n"
        "    return [float('say 0' in str(prompt)) for prompt in prompts]\n"
        "def bonus(prompts, **_):\n"
        "    return [5.0] * len(prompts)\n"
    )
    rewards = [{"type": "python", "function": f"marks:{name}", "weight": 0.5} for name in ("right", "bonus")]
    spec = GRPO | {"steps": 1, "rewards": rewards, "evaluation": {"samplesPerPrompt": 4, "passReward": "right"}}
    spec["data"] = spec["data"] | {"eval": [{"path": "rows.jsonl", "limit": 4}]}
    printed = run(spec)
    # One row of four passes, and the one whose reward fails counts as not passing.
    assert "eval/pass@1 0.25  eval/pass@4 0.25" in printed
    assert "passes when the reward right is at least 1" in printed
    with pytest.raises(ManifestError, match=r"passReward: there is no reward named `rigth`. Did you mean `right`"):
        run(spec, overrides=["evaluation.passReward=rigth"])


def compared(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False).stdout.splitlines()


@pytest.mark.parametrize(
    ("kept", "order"),
    [({"keepBest": "eval/reward"}, "bac"), ({"keepBest": "eval/reward", "better": "lower"}, "cba"), ({}, "abc")],
)
def test_runs_are_ranked_and_linked_by_the_step_that_their_model_is_of(folder, kept, order):
    for name, scores in {"a": [5, 6, 6], "b": [5, 9, 4], "c": [5, 1, 3]}.items():
        run = write_folder(folder / "runs" / name, [{"step": n, "eval/reward": x} for n, x in enumerate(scores)])
        job = json.loads((run / "rljob.json").read_text())
        job["spec"]["checkpoint"] = kept
        (run / "rljob.json").write_text(json.dumps(job))
    lines = compared("runs")
    assert lines[0].split()[3:] == [*["best:eval/reward"] * bool(kept), "eval/reward"]
    assert "".join(line[0] for line in lines[1:4]) == order
    assert lines[-1].endswith("&".join(f"job=runs%2F{name}" for name in order))
    assert [line[0] for line in compared("runs", "--metric=eval/reward")[1:4]] == list("abc")


def test_the_table_tells_of_a_setting_that_a_run_never_trained_with(folder):
    message = f"Finished at step 9, {UNUSED_EDIT} spec.algorithm.klCoefficient."
    write_folder(folder / "runs/late", [{"step": 9, "reward": 1}], reason="Finished", message=message)
    assert compared("runs")[3] == f"late: Finished: {message}"


def test_with_job_a_setting_is_for_that_job_alone(folder):
    jobs = load_manifest(write_manifest(folder, *CHAIN), ["seed=7", "first:batchSize=5"], only="last").jobs
    found = {job.name: (job.spec.seed == 7, job.spec.batch_size == 5) for job in jobs}
    assert found == {"first": (False, True), "last": (True, False)}


def test_the_table_tells_of_a_setting_that_a_run_had_for_only_some_steps(folder):
    edits = [{"step": 7, "field": f"spec.{field}", "was": 1, "now": 2} for field in ("steps", "rewards[0].weight")]
    write_folder(folder / "runs/steered", [{"step": 9, "reward": 1}], edits=edits)
    assert compared("runs")[2:5] == ["", "steered: from step 7, rewards[0].weight: 1 to 2", ""]
