"""A small GRPO job whose output shows every row that it trained."""

from collections import Counter

from tests.support.jobs import write_rows
from tests.support.tiny import tiny_model

ROWS, BATCH, SAMPLES = 22, 4, 2
USER_CODE = """
import pathlib, time

def distinct(completions, **_):
    return [len(set(text)) / (len(text) + 1) for text in completions]

def token_sum(completion_ids, **_):
    return [sum(ids) / 1000 for ids in completion_ids]

def gate(step, **_):
    limit = pathlib.Path("last-step")
    while limit.exists() and step > int(limit.read_text() or 0):
        time.sleep(0.02)
"""


def grpo_spec(folder, allocation="hf.d1m1p1+d1m1p1", staleness=0, **fields):
    (folder / "user.py").write_text(USER_CODE)
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"Row {number}:"} for number in range(ROWS)])
    model = tiny_model(folder / "tiny", chat=False, hidden_size=128, head_dim=32, initializer_range=0.05)
    spec = {
        "algorithm": {"name": "grpo", "samplesPerPrompt": SAMPLES, "maxStaleness": staleness},
        "allocation": allocation,
        "models": {"actor": {"path": str(model), "optimizer": {"learningRate": 1e-3}}},
        "rewards": [{"type": "python", "function": "user.py:distinct"}],
        "data": {"train": [{"path": rows}]},
        "sampling": {"maxNewTokens": 12, "temperature": 0.7},
        "hooks": {"beforeStep": "user.py:gate"},
        "logging": {"samplesPerStep": BATCH * SAMPLES},
        "batchSize": BATCH,
        "steps": 4,
    }
    return spec | fields


def run_up_to(folder, step):
    """The job waits before any later step."""
    (folder / "last-step").write_text(str(step))


def assert_each_row_trained_once(result, epochs):
    trained = Counter((line["epoch"], line["row"]) for line in result.samples)
    assert trained == {(epoch, row): SAMPLES for epoch in range(epochs) for row in range(ROWS)}


def oldest_token_ages(result):
    return [line["step"] - 1 - line["versions"][0] for line in result.samples]
