"""`rljob data` and `rljob score`, run as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.helpers import write_lines
from tests.support.jobs import manifest_of, write_manifest
from tests.support.manifests import rljob
from tests.support.tiny import tiny_model, tiny_tokenizer

NOISY = """
import os, sys
print("imported")
def brevity(completions, completion_ids, **columns):
    print("noise"), os.write(1, b"more noise\\n"), sys.stdin.read()
    return [os.environ["SIGN"] == "-" and -1 / len(text) for text in completions]
"""
IMPORTS = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}


def write_job(rows, rewards, *others, name="job", **spec):
    write_lines(f"{name}/rows.jsonl", rows)
    sections = {"algorithm": {"name": "grpo"}, "models": {"actor": {"path": "./model"}}, "rewards": rewards}
    return write_manifest(
        Path(name), manifest_of(sections | {"data": {"train": [{"path": "rows.jsonl"}]}} | spec), *others
    )


def config_map(**files):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "mine"}, "data": files}


def lines(result, code=0, tracebacks=0):
    assert result.returncode == code, result.stderr
    assert result.stderr.count("Traceback") == tracebacks and "rljob_worker/" not in result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_data_prints_rows_from_config_maps_and_folders_without_torch():
    write_lines("job/more/b.jsonl", [{"prompt": "b"}])
    train = [{"path": "a.csv"}, {"path": "more"}, {"path": "m*/*.jsonl"}, {"path": "../job/rows.jsonl"}]
    table = config_map(**{"a.csv": "Question;Answer\né;007\n"})
    file = write_job([{"prompt": "c"}], [{"type": "math"}], table, files=["mine"], data={"train": train})
    result = rljob("data", file, env=IMPORTS | {"PYTHONIOENCODING": "ascii"}, encoding="utf-8")
    assert lines(result) == [
        {"prompt": "é", "answer": "007", "source": "a"},
        {"prompt": "b", "source": "more"},
        {"prompt": "b", "source": "m"},
        {"prompt": "c", "source": "rows"},
    ]
    assert "the job will not start: more/b.jsonl, line 1: has no ground truth" in result.stderr
    assert " torch" not in result.stderr


def test_data_names_a_bad_row_and_ends_quietly_when_its_reader_leaves():
    result = rljob("data", write_job([{"prompt": "a"}, {}], [{"type": "math"}]))
    assert lines(result, code=1) == []
    assert result.stderr.startswith("error: rows.jsonl, line 2: has no prompt")
    file = write_job([{"prompt": "a" * 1000, "answer": 1}] * 500, [{"type": "math"}])
    command = [sys.executable, "-m", "rljob", "data", file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_score_sums_the_rewards_and_keeps_user_codes_output_apart():
    rows = [{"prompt": "Q", "answer": 18, "completion": text} for text in ("18", "", "It is 17")]
    rewards = [{"type": "math"}, {"type": "python", "function": "mine:brevity", "weight": 0.5}]
    settings = {"files": ["mine"], "env": [{"name": "SIGN", "value": "-"}]}
    result = rljob("score", write_job(rows, rewards, config_map(**{"mine.py": NOISY}), **settings), env=IMPORTS)
    error = "ZeroDivisionError: division by zero (mine.py, line 6)"
    assert lines(result, code=1, tracebacks=1) == [
        {"reward": 0.75, "rewards": {"math": 1, "brevity": -0.5}},
        {"reward": None, "rewards": {"math": 0, "brevity": None}, "errors": {"brevity": error}},
        {"reward": -0.0625, "rewards": {"math": 0, "brevity": -0.125}},
    ]
    assert f"error: a reward failed on 1 of the rows, first on rows.jsonl, line 2: brevity: {error}" in result.stderr
    assert "more noise" in result.stderr
    assert " torch" not in result.stderr


def test_score_tokenizes_for_a_function_that_reads_the_ids():
    file = write_job([{"prompt": "Q", "completion": "né"}], [{"type": "python", "function": "mine:f"}])
    Path("job/mine.py").write_text("def f(completion_ids, **rest): return [len(ids) for ids in completion_ids]")
    assert "needs a tokenizer.json" in rljob("score", file).stderr
    tiny_tokenizer().save_pretrained("job/model")
    assert lines(rljob("score", file))[0]["reward"] == 3


def test_score_needs_completions():
    result = rljob("score", write_job([{"question": "Q", "answer": "1"}], [{"type": "math"}]))
    assert lines(result, code=1) == []
    assert "rows.jsonl, line 1: has no completion to score" in result.stderr


@pytest.mark.slow
def test_tokens_shows_what_has_a_loss():
    file = write_job([{"prompt": "Q", "completion": "AB"}], [], algorithm={"name": "sft"})
    tiny_model(Path("job/model"), chat=False)
    stretches = [{"text": "<s>Q", "tokens": 2, "loss": False}, {"text": "AB</s>", "tokens": 3, "loss": True}]
    assert lines(rljob("data", file, "--tokens")) == [{"from": "rows.jsonl, line 1", "sequences": [stretches]}]
