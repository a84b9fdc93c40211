"""Toy jobs on a tiny model. Every algorithm's task is the same: to prefer the lower half of the vocabulary."""

from pathlib import Path
from textwrap import dedent

from safetensors.torch import load_file

from tests.support.jobs import write_rows

REWARD = """
def low(completion_ids, **columns):
    return [sum(token < 132 for token in ids) / len(ids) for ids in completion_ids]
"""
WORDS = ["ab", "cde", "f", "ghij", "kl", "m", "nop", "qr"]


def toy_spec(folder, actor, algorithm, code="", rate=1e-2, **fields):
    """Writes the data and `toy.py`, which holds the reward and `code`. A name or a dict may give the algorithm."""
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
    samples = algorithm["name"] in ("grpo", "ppo", "onlineDpo", "distill", "eval") or "actor_gen" in algorithm.get(
        "calls", ()
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "toy.py").write_text(REWARD + dedent(code))
    for name, words in (("train", WORDS), ("held", ["st", "u", "vwx"])):
        replies = {"completion": "yes"} if algorithm["name"] == "sft" else {"chosen": "yes", "rejected": "NO"}
        write_rows(Path(folder, f"{name}.jsonl"), [{"prompt": word, **({} if samples else replies)} for word in words])
    spec = {
        "algorithm": algorithm,
        "models": {"actor": {"path": actor, "optimizer": {"learningRate": rate}}},
        "data": {"train": [{"path": "train.jsonl"}], "eval": [{"path": "held.jsonl"}]},
        "batchSize": 4,
    }
    if samples:
        spec |= {"rewards": [{"type": "python", "function": "toy:low"}], "sampling": {"maxNewTokens": 3}}
    return spec | fields


def without_costs(lines):
    """Metrics lines without their times and memory."""
    return [
        {
            k: v
            for k, v in line.items()
            if not k.startswith(("time/", "memory/")) and not k.endswith(("_seconds", "mfu"))
        }
        for line in lines
    ]


def weights_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
