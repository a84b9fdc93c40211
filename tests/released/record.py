"""Keeps what this version promises in a folder named after it: `python -m tests.released.record`."""

import json
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import tests.conftest  # noqa: F401 (one thread, so that workers can be forked)
from tests.released.surface import surface
from tests.support.jobs import run_job, start_job, write_rows
from tests.support.runs import puppet
from tests.support.runs.specs import PPO, hold_before, release
from tests.support.tiny import tiny_model

ROOT = Path(__file__).parents[2]
# A large epsilon, so that rounding in a gradient near zero does not decide a weight's direction.
_ACTOR = {"path": "./tiny", "optimizer": {"learningRate": 1e-2, "epsilon": 1e-4}}
_SPEC = PPO | {"models": {"actor": _ACTOR}, "steps": 3, "checkpoint": {"everySteps": 2}, "replay": {"keepSteps": 1}}


def record(target):
    shutil.copytree(ROOT / "examples", target / "manifests", ignore=shutil.ignore_patterns("derived-image"))
    shutil.copy(ROOT / "crds/rljobs.yaml", target)
    shutil.copy(ROOT / "charts/rljob/values.yaml", target)
    (target / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        _run_twice(Path(folder))
        left_out = shutil.ignore_patterns("logs", "holding", "__pycache__", ".lock")
        shutil.copytree(folder, target / "job", ignore=left_out)


def _run_twice(folder):
    tiny_model(folder / "tiny", layers=1, hidden_size=8, intermediate_size=8, head_dim=2)
    write_rows(folder / "rows.jsonl", [{"prompt": f"say {n}"} for n in range(7)])
    shutil.copy(puppet.__file__, folder)
    with start_job(_SPEC, folder, "stopped") as job:
        hold_before(job, folder, 3)
        job.until(lambda: job.status.progress.checkpoint_step == 2, "the checkpoint")
    release(folder)
    run_job(_SPEC, folder, "finished")


if __name__ == "__main__":
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    if (destination := Path(__file__).with_name(version)).exists():
        sys.exit(f"{version} is recorded already. Raise the version in pyproject.toml.")
    record(destination)
