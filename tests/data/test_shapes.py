"""The shapes that are recognised without configuration, and the settings that change a row."""

import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rljob_api.errors import ManifestError, UserError
from tests.data.helpers import assistant, spec_for, system, understood, user, write_lines

Q, A, B = user("Q"), assistant("A"), assistant("B")
HH = "\n\nHuman: Hi\n\nAssistant: Yo\n\nHuman: Q\n\nAssistant:"
SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
PAIR = {"prompt": [Q], "chosen": [A], "rejected": [B]}
SHAPES = {
    "standard": ("sft", {"prompt": "Q", "completion": " A"}, {"prompt": "Q", "completion": " A"}),
    "text": ("sft", {"text": "Once"}, {"prompt": "", "completion": "Once"}),
    "conversational": ("sft", {"prompt": [Q], "completion": [A]}, {"prompt": [Q], "completion": [A]}),
    "messages": ("sft", {"messages": [Q, A, Q, B]}, {"prompt": [Q], "completion": [A, Q, B]}),
    "messages as a prompt": ("grpo", {"messages": [Q, A, Q, B]}, {"prompt": [Q, A, Q], "completion": [B]}),
    "messages beside a prompt": ("sft", {"prompt": "Q", "messages": [Q, A]}, {"prompt": [Q], "completion": [A]}),
    "parts": ("grpo", {"prompt": [user([{"type": "text", "text": "Q"}])]}, {"prompt": [Q]}),
    "in a cell": ("sft", {"messages": repr([Q, A])}, {"prompt": [Q], "completion": [A]}),
    "sharegpt": ("sft", {"conversations": SHAREGPT}, {"prompt": [system("S"), Q], "completion": [A]}),
    "alpaca": ("sft", {"instruction": "Q", "input": "I", "output": "A"}, {"prompt": "Q\n\nI", "completion": "A"}),
    "alpaca alone": ("sft", {"instruction": "Q", "input": "", "output": 7}, {"prompt": "Q", "completion": "7"}),
    "gsm8k": ("grpo", {"question": "Q", "answer": "So\n#### 1,000"}, {"prompt": "Q", "answer": "So\n#### 1,000"}),
    "gsm8k to imitate": ("sft", {"question": "Q", "answer": "A"}, {"prompt": "Q", "completion": "A", "answer": "A"}),
    "other columns": ("grpo", {"problem": "Q", "Level": 3}, {"prompt": "Q", "columns": {"level": 3}}),
    "pair": (
        "dpo",
        {"prompt": "Q", "chosen": "Q1", "rejected": "Q2"},
        {"prompt": "Q", "chosen": "Q1", "rejected": "Q2"},
    ),
    "conversational pair": ("dpo", PAIR, PAIR),
    "whole conversations": ("dpo", {"chosen": [Q, A], "rejected": [Q, B]}, PAIR),
    "whole conversations and a prompt": ("dpo", {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B]}, PAIR),
    "transcripts": (
        "dpo",
        {"chosen": f"{HH} I do", "rejected": f"{HH} I don't"},
        {"prompt": HH, "chosen": " I do", "rejected": " I don't"},
    ),
    "whole texts": (
        "dpo",
        {"chosen": "The sky is blue.", "rejected": "The sky is black."},
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."},
    ),
    "unrelated texts": (
        "rewardModel",
        {"chosen": "x", "rejected": "y"},
        {"prompt": "", "chosen": "x", "rejected": "y"},
    ),
}
BAD = [
    ("sft", {"prompt": "Q"}, "has no completion"),
    ("sft", {"messages": [Q]}, "has no completion"),
    ("sft", {"messages": "Q"}, "`messages` must be a list of messages"),
    ("sft", {"prompt": [Q], "completion": [Q]}, "`completion` has no assistant's turn"),
    ("dpo", {"prompt": "Q", "chosen": "A", "rejected": None}, "has no rejected"),
    ("dpo", {"task": "Q", "chosen": "x", "rejected": "y"}, "has no prompt"),
    ("grpo", {"prompt": []}, "`prompt` is an empty list"),
    ("grpo", {"prompt": [{"role": "user"}]}, "message 1 of `prompt` has no content"),
    ("grpo", {"prompt": [{"role": "usr", "content": "Q"}]}, "message 1 of `prompt` has the unknown role `usr`"),
    ("grpo", {"prompt": [user([{"type": "audio"}])]}, "message 1 of `prompt` has a part that is neither text nor"),
]


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_is_recognised(name):
    algorithm, record, expected = SHAPES[name]
    assert understood(write_lines("a.jsonl", [record]), algorithm) == [expected]


@pytest.mark.parametrize(("algorithm", "record", "message"), BAD)
def test_a_bad_row_says_what_it_lacks(algorithm, record, message):
    with pytest.raises(UserError, match=re.escape(f"a.jsonl, line 1: {message}")):
        understood(write_lines("a.jsonl", [record]), algorithm)


def test_verl_parquet():
    others = {"data_source": "gsm8k", "reward_model": {"style": "rule", "ground_truth": "007"}, "extra_info": {"i": 1}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": [Q], **others}]), "verl.parquet")
    assert understood("verl.parquet") == [{"prompt": [Q], "answer": "007", "columns": others}]


def test_columns_map_anything_else_and_reach_into_objects():
    write_lines("a.jsonl", [{"Task": "Q", "prompt": "unused", "tries": [{"text": "A"}], "answer": "1", "key": 2}])
    columns = {"prompt": "task", "completion": "tries.0.text", "answer": "key"}
    (row,) = understood({"path": "a.jsonl", "columns": columns}, "sft")
    assert (row["prompt"], row["completion"], row["answer"]) == ("Q", "A", "2")
    with pytest.raises(UserError, match=r"no column `tsk`, which columns.prompt names. Did you mean `Task`"):
        understood({"path": "a.jsonl", "columns": {"prompt": "tsk"}})
    with pytest.raises(ManifestError, match="Write it as `prompt: task`"):
        spec_for({"path": "a.jsonl", "columns": {"task": "prompt"}})


def test_the_prompt_template_fills_columns_once_and_leaves_latex_alone():
    write_lines("a.jsonl", [{"question": "{answer}?", "Topic": "sets", "answer": "4"}, {"prompt": [Q], "topic": 1}])
    rows = understood("a.jsonl", promptTemplate=r"{topic}: {prompt} \boxed{} \boxed{answer} {{x}} {1}")
    assert rows[0]["prompt"] == r"sets: {answer}? \boxed{} \boxed{answer} {x} {1}"
    assert rows[1]["prompt"] == [user(r"1: Q \boxed{} \boxed{answer} {x} {1}")]
    with pytest.raises(UserError, match=r"line 1: has no column `topics`.*Did you mean `Topic`"):
        understood("a.jsonl", promptTemplate="{topics}")
    with pytest.raises(ManifestError, match="promptTemplate: names no column"):
        spec_for("a.jsonl", data={"promptTemplate": "{{question}}"})


def test_the_system_prompt_is_for_rows_that_have_none():
    write_lines("a.jsonl", [{"prompt": "Q"}, {"prompt": [system("own"), Q]}, {"prompt": "Q", "system": "own"}])
    prompts = [row["prompt"] for row in understood("a.jsonl", systemPrompt="S")]
    assert prompts == [[system("S"), Q], [system("own"), Q], [system("own"), Q]]


def test_bad_rows_can_be_dropped(caplog):
    Path("a.csv").write_text("prompt,answer\n,1\nQ,2\n")
    assert understood("a.csv", badRows="drop") == [{"prompt": "Q", "answer": "2"}]
    assert "a.csv, line 2: its prompt is empty" in caplog.text
