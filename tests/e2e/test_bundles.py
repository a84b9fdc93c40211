"""`rljob submit` of a large folder, a package and a local model, through each kind of claim."""

import hashlib
import json
import os
import sys

import numpy as np

from tests.e2e.marks import SLOW
from tests.e2e.team import Job, read_lines
from tests.e2e.tiny_jobs import tiny_job, weights

pytestmark = SLOW

REWARD = """
import hashlib
from pathlib import Path

def marked(completions, **_):
    assert hashlib.sha256(Path("data/blob.bin").read_bytes()).hexdigest() == DIGEST
    return [float(Path(__file__).with_name("score.txt").read_text())] * len(completions)
"""


def write_project(folder):
    from tests.support.tiny import tiny_model

    tiny_model(folder / "model")
    blob = os.urandom(48 << 20)
    files = {
        "data/blob.bin": blob,
        "data/parts/train-0.jsonl": b"".join(b'{"prompt": "Row %d:"}\n' % number for number in range(8)),
        "scores/__init__.py": b"from .marks import marked\n",
        "scores/marks.py": f"DIGEST = {hashlib.sha256(blob).hexdigest()!r}\n{REWARD}".encode(),
        "scores/score.txt": b"0.75",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    spec = {
        "models": {"actor": {"path": "./model", "optimizer": {"learningRate": 0}}},
        "data": {"train": [{"path": "data"}]},
        "rewards": [{"type": "python", "function": "scores:marked", "concurrency": 1}],
    }
    (folder / "job.yaml").write_text(json.dumps(tiny_job("carried", "grpo", files=[], steps=2, **spec)))
    return folder / "job.yaml"


def test_local_files_reach_the_jobs_own_claim_and_a_shared_one(release, team, tmp_path):
    def rljob(*arguments):
        return release.cluster.run(sys.executable, "-m", "rljob", *arguments, "-n", team.namespace, timeout=1500)

    manifest = write_project(tmp_path / "project")
    assert "Copying" in rljob("submit", manifest, "--follow").stderr
    assert "Copying" not in rljob("submit", manifest).stderr
    output = Job(team, "carried").download(tmp_path)
    assert [line["reward"] for line in read_lines(output / "metrics.jsonl")] == [0.75] * 2
    np.testing.assert_equal(weights(output), weights(manifest.parent))

    team.add_claim("shared")
    sweep = rljob("sweep", manifest, "--set=seed=1,2", "--set=storage.claimName=shared", "--parallel=1")
    assert sweep.stderr.count("Copying") == 1
    rows = sweep.stdout[sweep.stdout.index("NAME") :].splitlines()[1:3]
    assert [row.split()[1:5] for row in rows] == [[seed, "Succeeded", "2/2", "0.75"] for seed in "12"]
    assert not [pod for pod in team.get("pods")["items"] if pod["metadata"]["name"].endswith("-upload")]
