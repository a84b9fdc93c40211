"""Shares this machine's GPUs or CPUs among a job's workers."""

import importlib.metadata
import os
import subprocess
from dataclasses import dataclass
from typing import Self

from rljob_api.errors import ManifestError
from rljob_api.lifecycle import WorkerId
from rljob_api.plan import Plan
from rljob_api.spec import RLJobSpec
from rljob_worker.runtime.machine import usable_cpus

MAX_CPU_PROCESSES = 64


@dataclass(frozen=True)
class Devices:
    plan: Plan
    gpus: list[str]  # empty on a CPU
    threads: int  # for each device
    needed: int  # at most, when the job has all the servers that it may have

    @classmethod
    def find(cls, spec: RLJobSpec, plan: Plan, gpus: list[str] | None = None) -> Self:
        gpus = [] if spec.accelerator == "cpu" else _visible_gpus() if gpus is None else gpus
        if spec.accelerator not in (None, "cpu") and not gpus:
            raise ManifestError(
                f"spec.accelerator: is {spec.accelerator}, but torch has no GPU here. Add --set accelerator=cpu."
            )
        serving = plan.most_generation_replicas * plan.generation.devices_each if plan.generation else 0
        needed, room = max(spec.devices or 0, plan.trainer_devices + serving), len(gpus) or MAX_CPU_PROCESSES
        if needed > room:
            have = f"this machine has {room} GPUs" if gpus else f"at most {room} run on a CPU"
            if (spec.devices or plan.trainer_devices + plan.generation_devices) <= room:
                raise ManifestError(
                    f"spec.generation.autoscale.maxReplicas: the job could grow to {needed} devices, and {have}. "
                    "Lower it."
                )
            fix = f"devices={room}" if spec.devices else "allocation=d1m1p1"
            raise ManifestError(f"spec.allocation: takes {needed} devices, and {have}. Try --set {fix}.")
        # With no staleness, trainer and servers take turns, so each may have every CPU.
        busy = needed if spec.algorithm.max_staleness else max(plan.trainer_devices, serving)
        return cls(plan, gpus, max(1, usable_cpus() // busy), needed)

    def gpus_of(self, worker: WorkerId) -> list[str]:
        plan = self.plan
        if worker.role == "trainer":
            first, each = 0, plan.devices_per_pod
        else:
            first, each = plan.trainer_devices, plan.generation_devices // plan.generation_replicas
        return self.gpus[first + worker.number * each :][:each]


def _visible_gpus() -> list[str]:
    """Asks the driver, since importing torch would take seconds."""
    if importlib.metadata.version("torch").endswith("+cpu"):
        return []
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        present = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if chosen is None else [gpu for gpu in chosen.replace(" ", "").split(",") if gpu not in ("", "-1")]
