"""The commands and the Python client, with an editor's rights, against the real API server and operator."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from rljob import Client, JobFailed, RLJob, UserError
from rljob.main import app
from rljob_operator.kube.kinds import CONFIG_MAPS, JOBS
from tests.operator.dashboard.servers import on_this_machine
from tests.operator.team import DECOUPLED, GRPO, TWO_PODS
from tests.support.cluster.programs import program
from tests.support.jobs import read_rows

HUB_DATA = {"data": {"train": [{"path": "some/dataset"}]}}


@pytest.fixture(scope="module")
def kubeconfig(api_server, team, accounts):
    """Its current context is the editor's. `nobody` is another."""
    path = api_server.kubeconfig_for(team.namespace, "editor")
    config = yaml.safe_load(path.read_text())
    config["users"].append({"name": "nobody", "user": {"token": accounts["nobody"]}})
    config["contexts"].append({"name": "nobody", "context": config["contexts"][0]["context"] | {"user": "nobody"}})
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture(autouse=True)
def _use_kubeconfig(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))


def command(*arguments):
    """In this process, to spare the imports. What `main` would print as an error is raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_kubectl_rljob_submits_local_files_and_follows_the_job_to_its_end(team, pods, project):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    words = [program("kubectl"), "rljob", "submit", project / "job.yaml", "--name=short", "--set=steps=3", "--follow"]
    with subprocess.Popen(words, env=os.environ | {"PATH": path}, stdout=subprocess.PIPE, text=True) as process:
        pods.until(lambda: process.poll() is not None, "the command to end")
        printed = process.stdout.read()
    assert process.returncode == 0
    assert f"{team.namespace}/short submitted" in printed
    assert "Succeeded" in printed.splitlines()[-1]

    job = Client().get("short")
    (metrics,) = pods.storage.glob("short-*/metrics.jsonl")
    assert job.wait(timeout=0).progress.step == 3
    assert job.curves()["reward"] == [
        (line["step"], pytest.approx(line["reward"], rel=1e-3)) for line in read_rows(metrics)
    ]
    assert command("list").splitlines()[0].split()[:4] == ["NAME", "PHASE", "STEP", "LEFT"]
    assert ["short", "Succeeded", "3/3"] in [line.split()[:3] for line in command("list").splitlines()]
    assert "succeeded already" in command("submit", project / "job.yaml", "--name=short", "--set=steps=3")
    other_rate = "--name=short", "--set=models.actor.optimizer.learningRate=0.5"
    with pytest.raises(UserError, match=r"has finished, with other values of .*learningRate.*spec.steps above 3"):
        command("submit", project / "job.yaml", *other_rate, "--set=steps=3")
    assert team.request("GET", JOBS, "short")["metadata"]["generation"] == 1
    assert "would be accepted" in command("submit", project / "job.yaml", *other_rate, "--set=steps=4", "--dry-run")
    with pytest.raises(UserError, match="finished job does not run again"):
        command("resume", "short")


def test_a_sweep_shares_its_files_and_a_changed_job_is_refused(team, project):
    def submit(name, *more):
        return command("submit", project / "job.yaml", "--name", name, "--set=metadata.labels={sweep: a}", *more)

    jobs = [json.loads(submit(f"seed-{seed}", f"--set=seed={seed}", "-o", "json")) for seed in (1, 2)]
    assert [job["spec"]["seed"] for job in jobs] == [1, 2]
    (name,) = {name for job in jobs for name in job["spec"]["files"]}
    files = team.request("GET", CONFIG_MAPS, name)
    assert set(files["data"]) == {"rows.jsonl", "my_rewards.py"}
    assert {"seed-1", "seed-2"} <= {owner["name"] for owner in files["metadata"]["ownerReferences"]}
    assert command("list", "-l", "sweep=a", "-o", "name").split() == [
        "rljob.rljob.dev/seed-1",
        "rljob.rljob.dev/seed-2",
    ]
    assert len(yaml.safe_load(command("list", "-l", "sweep=a", "-o", "yaml"))["items"]) == 2

    with pytest.raises(UserError, match="another --name"):
        submit("seed-1", "--set=seed=3")
    assert "would be accepted" in submit("seed-3", "--dry-run")
    assert team.request("GET", JOBS, "seed-3") is None


def test_what_init_writes_is_accepted_with_its_config_map(team, tmp_path):
    command("init", "dpo", tmp_path / "job.yaml", "--name", "y")
    command("submit", tmp_path / "job.yaml")
    team.until_pods("y", "trainer-0-0")


def test_suspend_resume_scale_and_delete_from_python(team):
    job = Client().submit(RLJob(metadata={"generateName": "built-"}, spec=GRPO | HUB_DATA | DECOUPLED))
    command("suspend", job.name)
    team.until(job.name, phase="Suspended")
    with pytest.raises(TimeoutError, match="still Suspended"):
        job.wait(timeout=1)
    with pytest.raises(UserError, match="only a job that has succeeded"):
        command("download", job.name)
    job.scale(1)
    command("resume", job.name)
    team.until(job.name, phase="Pending", replicas=1)
    with pytest.raises(UserError, match="no generation pod 5"):
        command("logs", job.name, "--role=generation", "--index=5")
    job.delete()
    with pytest.raises(UserError, match="was deleted"):
        job.wait()


def test_a_failure_is_watched_and_its_words_cannot_steer_the_terminal(team):
    job = Client().submit({"metadata": {"name": "doomed"}, "spec": GRPO | HUB_DATA})
    changes = job.watch()
    next(changes)
    team.until_pods("doomed", "trainer-0-0")
    team.run("doomed-trainer-0-0")
    team.end("doomed-trainer-0-0", "failed", "InvalidData", "line 3: \x1b[2Jbad")
    assert list(changes)[-1].reason == "InvalidData"
    with pytest.raises(JobFailed, match="line 3"):
        job.wait()
    with pytest.raises(UserError, match=r"line 3: \\x1b\[2Jbad"):
        command("watch", "doomed")
    assert "line 3: \\x1b[2Jbad" in command("list", "-o", "wide")


def test_the_commands_tell_of_stopping_pods_and_of_the_pod_that_failed(team):
    for name in ("pausing", "halved"):
        team.start(name, "trainer-0-0", "trainer-0-1", **TWO_PODS)
    command("suspend", "pausing")
    team.until("pausing", reason="Suspending")
    assert ["pausing", "Suspending"] in [line.split()[:2] for line in command("list").splitlines()]
    team.end("halved-trainer-0-1", "failed", "InvalidModel", "it is broken.")
    team.end("halved-trainer-0-0", "retry", "PeerLost")
    with pytest.raises(UserError, match=f"`rljob logs halved -n {team.namespace} --index 1`"):
        command("watch", "halved")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["watch", "absent"], "There is no job `absent`"),
        (["suspend", "../pods"], "cannot be the name"),
        (["list", "-n", "kube-system"], 'cannot list resource "rljobs"'),
        (["-n", "kube-system", "list"], 'in the namespace "kube-system"'),
        (["list", "-A"], "at the cluster scope"),
        (["list", "--context", "nobody"], "nobody.* cannot list"),
        (["list", "--context", "absent"], "does not give the context `absent`"),
        (["list", "--kubeconfig", "/absent"], "There is no kubeconfig"),
    ],
)
def test_mistakes_are_explained(arguments, words):
    with pytest.raises(UserError, match=words):
        command(*arguments)


def test_rljob_dashboard_acts_with_the_kubeconfig(team):
    team.submit("from-laptop")
    with on_this_machine() as dashboard:
        assert dashboard.get("/api/jobs")["namespaces"] == [team.namespace]
        assert dashboard.request(f"/api/jobs/{team.namespace}/from-laptop/suspend", {"suspend": True}).status == 200
    team.until("from-laptop", phase="Suspended")
