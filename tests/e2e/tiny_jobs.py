"""Jobs on a tiny random model, whose files travel in a ConfigMap."""

import json
from pathlib import Path

from tests.e2e.team import IN_POD, read_lines

FILES = "tiny"
ROWS = 400
LINGER = {"beforeStep": "recipe:linger"}


def write_files(folder: Path, **config: object) -> Path:
    from tests.support.tiny import tiny_model  # Slow to import, and collecting the tests should not be.

    tiny_model(folder, **config)
    rows = [{"prompt": f"Row {n}:", "completion": "yes", "chosen": "yes", "rejected": "1234"} for n in range(ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "recipe.py").write_text((IN_POD / "recipe.py").read_text())
    return folder


def tiny_job(name: str, algorithm: str, **spec: object) -> dict:
    defaults = {
        "algorithm": {"name": algorithm},
        "models": {"actor": {"path": ".", "optimizer": {"learningRate": 1e-3}}},
        "data": {"train": [{"path": "rows.jsonl"}]},
        "batchSize": 2,
        "steps": 3,
        "files": [FILES],
    }
    if algorithm in ("grpo", "ppo"):
        defaults["algorithm"] = {"name": algorithm, "samplesPerPrompt": 2}
        defaults["rewards"] = [{"type": "python", "function": "recipe:letters", "concurrency": 1}]
        defaults["sampling"] = {"maxNewTokens": 8}
    return {"apiVersion": "rljob.dev/v1alpha1", "kind": "RLJob", "metadata": {"name": name}, "spec": defaults | spec}


def metric(output: Path, name: str) -> list[float]:
    return [line[name] for line in read_lines(output / "metrics.jsonl")]


def weights(output: Path) -> dict:
    from safetensors.numpy import load_file

    tensors = {name: value for file in output.glob("model/*.safetensors") for name, value in load_file(file).items()}
    assert tensors, f"{output} has no model"
    return tensors
