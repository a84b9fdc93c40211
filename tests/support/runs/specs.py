"""Small jobs, and what tests of whole runs ask about them."""

from contextlib import suppress

import psutil
import torch

from rljob_worker.weights.shards import read_shards
from tests.support.cluster.waiting import wait_for

SFT = {
    "algorithm": {"name": "sft"},
    "models": {"actor": {"path": "./tiny", "optimizer": {"learningRate": 1e-2, "schedule": "cosine"}}},
    "data": {"train": [{"path": "rows.jsonl"}]},
    "steps": 6,
    "batchSize": 3,
    "checkpoint": {"everySteps": 2},
    "hooks": {"beforeStep": "puppet:before_step"},
}
GRPO = SFT | {
    "algorithm": {"name": "grpo", "samplesPerPrompt": 3, "klCoefficient": 0.05},
    "rewards": [{"type": "python", "function": "puppet:variety"}],
    "sampling": {"maxNewTokens": 5},
}
PPO = GRPO | {"algorithm": {"name": "ppo", "klCoefficient": 0.05}}
TWO_PODS = {"allocation": "d2", "trainer": {"devicesPerPod": 1}}


def kubernetes_object(kind, name, **sections):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **sections}


def hold_before(job, folder, step):
    """Lets the job run until it is about to take this step."""
    (folder / "hold").write_text(str(step))
    holding = folder / "holding"
    job.until(lambda: holding.exists() and holding.read_text() == str(step), f"the start of step {step}")
    job.until_step(step - 1)


def release(folder):
    (folder / "hold").unlink()


def checkpoints_of(output):
    return sorted(path.name for path in output.glob("checkpoints/*"))


def without_times(metrics):
    measured = ("time/", "memory/", "step_seconds", "mfu", "critic/mfu")
    return [{name: value for name, value in line.items() if not name.startswith(measured)} for line in metrics]


def weights_of(output, name="model"):
    return dict(read_shards(output / name))


def assert_same_run(result, unbroken):
    assert without_times(result.metrics) == without_times(unbroken.metrics)
    assert result.samples == unbroken.samples
    torch.testing.assert_close(weights_of(result.folder), weights_of(unbroken.folder), rtol=0, atol=0)


def processes_in(folder):
    """Every process of a job has the job's working directory."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def assert_no_process_left(folder):
    wait_for(lambda: not processes_in(folder), "the job's processes to end", timeout=60, interval=0.05)
