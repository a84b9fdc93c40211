"""The kit, in an environment with only the GPU machine's packages. It also tests our oldest torch and transformers."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.cluster.programs import unavailable

ROOT = Path(__file__).parents[1]


def test_the_oldest_versions_that_are_claimed_are_the_containers():
    claimed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["worker"]
    container = (ROOT / "gpu_kit/container.txt").read_text().splitlines()
    for name in ("torch", "transformers"):
        [oldest] = [line.partition(">=")[2].partition(",")[0] for line in claimed if line.startswith(f"{name}>=")]
        assert f"{name}=={oldest}.0" in container


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_it_runs_to_its_report_without_a_network(tmp_path):
    uv, checkout, python = [sys.executable, "-m", "uv"], tmp_path / "checkout", tmp_path / "container/bin/python"
    if subprocess.run([*uv, "venv", "--python=3.12", tmp_path / "container"]).returncode:
        unavailable("uv finds no Python 3.12")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        unavailable("this user may not make a network namespace")
    subprocess.run(
        [*uv, "pip", "install", "--compile-bytecode", "--python", python, "-r", ROOT / "gpu_kit/container.txt"],
        check=True,
    )
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".venv", ".git", ".cache", ".*_cache", "outputs"))
    subprocess.run([sys.executable, "-m", "gpu_kit.gather"], cwd=checkout, check=True)

    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec make gpu PYTHON="$0"', python]
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OUT")}
    status = subprocess.run(offline, cwd=checkout, env=environment).returncode
    report = (checkout / "outputs/gpu/report.md").read_text()
    assert status == 0 and report.count(": passed in ") == 7, report
    assert "torch 2.11.0" in report and "transformers 5.17.0" in report and " skipped" not in report
    assert report.count("A profiled step took") == report.count("times TRL's speed") == 3
