"""The tutorial's first half, typed into a shell. tests/e2e has the second."""

import os
import statistics
import sys
from pathlib import Path

import pytest

from tests.docs.pages import save_tutorial_files, tutorial_commands
from tests.support.cluster.client import run
from tests.support.jobs import read_rows


@pytest.mark.slow
def test_it_teaches_the_real_model_to_praise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    save_tutorial_files(tmp_path, "distilbert/distilgpt2")
    printed = [run("bash", "-euc", commands).stdout for commands in tutorial_commands("On your machine")]

    rewards = [line["reward"] for line in read_rows(tmp_path / "outputs/praise/metrics.jsonl")]
    assert statistics.mean(rewards[-3:]) > rewards[0] + 0.3
    assert "generated_text" in printed[-1]
