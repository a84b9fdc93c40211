"""The quickstart with a generation server, in step with the trainer and two steps ahead. Each side has one core."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from rljob.local.order import place_jobs
from rljob.local.process import Process, start_python
from rljob.local.runner import LocalRun
from rljob_api.manifest import load_manifest
from rljob_api.protocol import ASSIGNMENT_VARIABLE, Assignment
from rljob_api.status import Phase

MANIFEST = Path(__file__).parent.parent / "examples" / "sentiment.yaml"
# The quickstart's completions are short, so it trains for longer than it generates. A cache with room for four
# samples at a time slows generation as long completions would, and changes no sample.
SETTINGS = ("allocation=hf.d1m1p1+d1m1p1", "accelerator=cpu", "generation.maxCacheTokens=96")
# By maxStaleness. The synchronous run is only timed; the other must also learn.
STEPS = {0: 8, 2: 27}
_WARM_UP_STEPS = 3


def main() -> None:
    if len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("This benchmark needs two cores.")
    print(f"{'maxStaleness':>12} {'steps':>6} {'steps an hour':>14} {'trainer waits':>14} {'last 5 rewards':>15}")
    rates = {}
    for staleness, steps in STEPS.items():
        lines, finished_at = _run(staleness, steps)
        # The last steps of an asynchronous run have nothing left to generate, which would flatter it.
        first, last = _WARM_UP_STEPS, steps - staleness
        rates[staleness] = 3600 * (last - first) / (finished_at[last] - finished_at[first])
        waiting = statistics.mean(line["time/waiting_share"] for line in lines[first:last])
        reward = statistics.mean(line["reward"] for line in lines[-5:])
        print(f"{staleness:>12} {steps:>6} {rates[staleness]:>14.0f} {waiting:>14.0%} {reward:>15.2f}", flush=True)
    print(f"maxStaleness 2 runs {rates[2] / rates[0]:.2f} times as many steps an hour as 0.")


def _run(staleness: int, steps: int) -> tuple[list[dict[str, float]], dict[int, float]]:
    """The lines of metrics.jsonl, and when each step's line appeared."""
    manifest = load_manifest(MANIFEST, (*SETTINGS, f"algorithm.maxStaleness={staleness}", f"steps={steps}"))
    finished_at: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as output:
        (placed,) = place_jobs(manifest, output)
        metrics = Path(output, "metrics.jsonl")
        with LocalRun(manifest, placed, starter=_start_on_its_core) as run:
            while not run.over:
                run.tick()
                for _ in range(20):
                    time.sleep(0.05)
                    finished_at.setdefault(metrics.read_text().count("\n") if metrics.exists() else 0, time.monotonic())
        if run.status.phase is not Phase.SUCCEEDED:
            raise SystemExit(f"The job failed: {run.status.message}")
        return [json.loads(line) for line in metrics.read_text().splitlines()], finished_at


def _start_on_its_core(environment: Mapping[str, str], directory: Path, log: IO[bytes] | None) -> Process:
    role = Assignment.model_validate_json(environment[ASSIGNMENT_VARIABLE]).role
    process = start_python({**environment, "OMP_NUM_THREADS": "1"}, directory, log)
    os.sched_setaffinity(process.pid, {sorted(os.sched_getaffinity(0))[0 if role == "trainer" else -1]})
    return process


if __name__ == "__main__":
    main()
