"""Against a real MLflow server, whose own client reads the results back."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from tests.rollouts.agents.libraries.serving import environment_python
from tests.support.cluster.waiting import wait_for
from tests.support.jobs import run_job, start_job
from tests.support.runs.specs import GRPO, hold_before, release
from tests.training.test_steering import at_rate, stop_after

pytestmark = pytest.mark.slow
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
READ = """
import json, sys, mlflow
client = mlflow.MlflowClient(sys.argv[1])
(run,) = client.search_runs([client.get_experiment_by_name("our team/grpo").experiment_id])
logged = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
history = {key: [[each.step, each.value] for each in points] for key, points in logged.items()}
print(json.dumps([run.info.run_name, run.info.status, run.data.params, run.data.tags, history]))
"""


@contextmanager
def mlflow_server(python, folder, port):
    def answers():
        assert process.poll() is None, (folder / "mlflow.log").read_text()
        with suppress(OSError), closing(urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5)):
            return True

    options = ["--host=127.0.0.1", f"--port={port}", "--workers=1", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    with (folder / "mlflow.log").open("ab") as log:
        own = {"cwd": folder, "env": os.environ | QUIET, "stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen([python, "-m", "mlflow", "server", *options], **own)
    try:
        wait_for(answers, "MLflow", timeout=600, interval=1)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_one_run_has_every_step_through_an_outage_and_an_edit(folder):
    python = environment_python("mlflow", "3.18.0")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    spec = GRPO | at_rate(0.01) | {"data": GRPO["data"] | {"eval": GRPO["data"]["train"]}, "steps": 4}
    spec |= {"logging": {"mlflow": {"experiment": "our team/grpo"}}}
    assert "mlflow.url: is required" in run_job(spec, folder, "nowhere", check=False).status.message
    spec |= {"env": [{"name": "MLFLOW_TRACKING_URI", "value": url}]}

    with ExitStack() as stack:
        with start_job(spec, folder) as job:
            hold_before(job, folder, 2)
            assert any("out of reach" in warning for warning in job.status.warnings)
            stack.enter_context(mlflow_server(python, folder, port))
            release(folder)
            job.finish()
        stop_after(5, spec | {"steps": 6, "checkpoint": {"everySteps": 5}}, folder)
        result = run_job(spec | at_rate(0.02) | {"steps": 6}, folder)
        read = subprocess.run([python, "-c", READ, url], env=os.environ | QUIET, capture_output=True, text=True)
        wrong = {"logging": {"mlflow": {"experiment": "a", "url": f"{url}/elsewhere"}}}
        assert "HTTP status 404" in run_job(spec | wrong, folder, "wrong", check=False).status.message

    assert read.returncode == 0, read.stderr
    name, status, parameters, tags, history = json.loads(read.stdout)
    assert (name, status, parameters["steps"], parameters["algorithm.name"]) == ("test", "FINISHED", "4", "grpo")
    assert (tags["edited.steps"], tags["edited.models.actor.optimizer.learningRate"]) == ("6", "0.02")
    assert tags["edited.checkpoint.everySteps"] == "2"  # edited, and then back
    for ours, theirs in (("reward", "reward"), ("loss", "loss"), ("eval/pass@1", "eval/pass_at_1")):
        assert sorted(history[theirs]) == [[line["step"], line[ours]] for line in result.metrics if ours in line]
