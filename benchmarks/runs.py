"""Runs one side of a comparison in processes of its own, and measures it."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks import workloads
from benchmarks.process_memory import GIB, resident_bytes
from benchmarks.profiles import top_rows
from benchmarks.workloads import Trial

# Without these, glibc returns every large tensor's memory to the system. Our worker sets the same for itself.
_TRL_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


@dataclass(frozen=True)
class Measurement:
    steps: list[dict[str, float]]  # lines of metrics.jsonl
    rates: list[float]  # each step's, in the workload's unit
    peak_bytes: int  # on the GPU if there is one
    warnings: list[str]
    profile: str

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    def __str__(self) -> str:
        spread = f"{min(self.rates):.4g} to {max(self.rates):.4g}"
        return f"median {self.rate:.4g} ({spread}), peak memory {self.peak_bytes / GIB:.2f} GiB"


def manifest_of(trial: Trial) -> dict[str, object]:
    """Nothing in it is tuned."""
    actor = {"path": trial.model, "optimizer": {"learningRate": workloads.LEARNING_RATE}}
    spec: dict[str, object] = {
        "algorithm": {"name": trial.algorithm},
        "models": {"actor": {**actor, "lora": workloads.LORA} if trial.lora else actor},
        "data": {"train": [{"path": "rows.jsonl"}], "shuffle": False},
        "steps": trial.steps,
        "batchSize": trial.batch_size,
        "accelerator": "nvidia.com/gpu" if trial.on_gpu else "cpu",
    }
    if trial.profiled:
        spec["logging"] = {"profileSteps": [trial.steps]}
    if trial.algorithm == "grpo":
        spec["algorithm"] = {"name": "grpo", "samplesPerPrompt": workloads.SAMPLES_PER_PROMPT}
        spec["sampling"] = {"maxNewTokens": trial.max_new_tokens}
        spec["rewards"] = [{"type": "python", "function": f"{workloads.__file__}:distinct_share"}]
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": trial.algorithm}, "spec": spec}


def run_rljob(trial: Trial) -> Measurement:
    return _measure(trial, ["rljob", "run", "job.yaml", "--output", "output"], {})


def run_trl(trial: Trial) -> Measurement:
    return _measure(trial, ["benchmarks.trl_side"], _TRL_ALLOCATOR)


def _measure(trial: Trial, command: list[str], environment: dict[str, str]) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in trial.rows))
        (folder / "job.yaml").write_text(json.dumps(manifest_of(trial)))
        (folder / "trial.json").write_text(json.dumps(asdict(trial)))
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        host_bytes = _run_for_peak_memory(command, folder, os.environ | environment | {"PYTHONPATH": path})
        steps = [json.loads(line) for line in (folder / "output/metrics.jsonl").read_text().splitlines()]
        profile = "".join(map(top_rows, folder.glob("output/profiles/*.json")))
        logs = (line for log in folder.glob("output/logs/*.log") for line in log.read_text().splitlines())
        warnings = [line for line in logs if " WARNING " in line]
    key = workloads.UNITS[trial.algorithm].replace(" ", "_")
    rates = [step.get(key, trial.batch_size) / step["step_seconds"] for step in steps]
    peak = int(steps[-1].get("memory/peak_device_bytes", host_bytes))
    return Measurement(steps, rates[1:-1] if trial.profiled else rates, peak, warnings, profile)


def _run_for_peak_memory(command: list[str], folder: Path, environment: dict[str, str]) -> int:
    """The largest process's peak, plus what each of the others had to itself, so that shared pages count once."""
    peaks: dict[int, int] = {}
    private: dict[int, int] = {}
    with (folder / "log").open("w+") as log:
        process = psutil.Popen([sys.executable, "-m", *command], cwd=folder, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for member in (process, *process.children(recursive=True)):
                    if peak := resident_bytes("VmHWM", member.pid):
                        peaks[member.pid] = peak
                    if peaks.get(member.pid, 0) < max(peaks.values(), default=0):
                        private[member.pid] = max(private.get(member.pid, 0), member.memory_full_info().uss)
                process.wait(timeout=1)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()[-4000:]}\n{' '.join(command)} failed")
    largest = max(peaks, key=peaks.__getitem__)
    return peaks[largest] + sum(size for pid, size in private.items() if pid != largest)
