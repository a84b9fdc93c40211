"""Runs RLJob with its defaults and then TRL with its best settings, on the same rows, model and cores."""

import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.workloads import Workload

# Without these, glibc returns every large tensor's memory to the system. Our worker sets the same for itself.
TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


@dataclass(frozen=True)
class Measurement:
    rates: list[float]  # of each step
    peak_bytes: int

    def __str__(self) -> str:
        spread = f"{min(self.rates):.3g} to {max(self.rates):.3g}"
        return f"median {statistics.median(self.rates):.3g} ({spread}), peak memory {self.peak_bytes / 2**30:.1f} GiB"


def compare(workload: Workload, gsm8k: Path, steps: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = itertools.islice(workload.rows(gsm8k), steps * workload.batch_size)
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        (folder / "job.yaml").write_text(json.dumps(_manifest(workload, steps)))
        print(f"{workload.unit} a second, over {steps} whole steps")
        ours = _measure(
            workload,
            ["rljob", "run", f"{folder}/job.yaml", "--output", f"{folder}/out"],
            {},
            folder / "out/metrics.jsonl",
        )
        print(f"RLJob  {ours}", flush=True)
        theirs = _measure(
            workload, ["benchmarks.trl_side", workload.name, name, str(steps)], TRL_ALLOCATOR, folder / "trl.jsonl"
        )
        print(f"TRL    {theirs}")
    speed = statistics.median(ours.rates) / statistics.median(theirs.rates)
    print(f"RLJob has {speed:.2f} times TRL's speed and {ours.peak_bytes / theirs.peak_bytes:.2f} of its peak memory")


def _manifest(workload: Workload, steps: int) -> dict[str, object]:
    spec: dict[str, object] = {
        "algorithm": {"name": workload.name},
        "models": {"actor": {"path": workloads.MODEL, "optimizer": {"learningRate": workloads.LEARNING_RATE}}},
        "data": {"train": [{"path": "rows.jsonl"}], "shuffle": False},
        "steps": steps,
        "batchSize": workload.batch_size,
        "accelerator": "cpu",
    }
    if workload.name == "grpo":
        spec["algorithm"] = {"name": "grpo", "samplesPerPrompt": workloads.SAMPLES_PER_PROMPT}
        spec["sampling"] = {"maxNewTokens": workloads.MAX_NEW_TOKENS}
        spec["rewards"] = [{"type": "python", "function": f"{workloads.__file__}:distinct_share"}]
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": workload.name}, "spec": spec}


def _measure(workload: Workload, command: list[str], environment: dict[str, str], metrics: Path) -> Measurement:
    peak_bytes = _run_for_peak_memory([sys.executable, "-m", *command], environment)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    key = workload.unit.replace(" ", "_")
    return Measurement([line.get(key, workload.batch_size) / line["step_seconds"] for line in lines], peak_bytes)


def _run_for_peak_memory(command: list[str], environment: dict[str, str]) -> int:
    """The sum of each process's own peak. Pages that forked processes share count again for each of them."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=os.environ | environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for member in (process, *process.children(recursive=True)):
                    if found := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{member.pid}/status").read_text()):
                        peaks[member.pid] = int(found[1]) << 10
                process.wait(timeout=0.5)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()[-4000:]}\n{' '.join(command)} failed")
    return sum(peaks.values())
