"""Runs tests/gpu on the pretend device, which has to be in a process before torch is."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster.programs import unavailable


@pytest.mark.timeout(1800)
def test_the_gpus_tests_pass_on_the_pretend_device(tmp_path):
    if sys.platform != "linux" or not shutil.which("g++"):
        unavailable("the pretend GPU needs Linux and g++")
    command = ["-m", "pytest", "-q", "-p", "tests.support.pretend_gpu.plugin", f"--basetemp={tmp_path}", "tests/gpu"]
    result = subprocess.run([sys.executable, *command], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
    assert " passed" in result.stdout and " skipped" not in result.stdout
