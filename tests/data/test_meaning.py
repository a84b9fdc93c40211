"""What is trained is what the row says, and whatever in it does not reach the tokens is refused or warned of."""

import importlib.util
import json
import re
from contextlib import closing
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from rljob_api.errors import UserError
from rljob_worker.data.loading import load_data
from rljob_worker.data.rows import Rows
from rljob_worker.data.sources import sources_of
from tests.data.helpers import assistant, spec_for, system, understood, user, write_lines
from tests.data.test_tokens import OPEN, shown, tokenized
from tests.support.tiny import CHAT_TEMPLATE, tiny_tokenizer

CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "</s>{% endfor %}" + OPEN
)
WITHOUT_REASONING = CHAT_TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")
FUNCTION = {"name": "sow", "parameters": {"type": "object", "properties": {"crop": {"type": "string"}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "sow", "arguments": {"crop": "rye"}}
OPENAI_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "sow", "arguments": '{"crop": "rye"}'}}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": '{"rows": 3}'}
OPENAI = {"messages": [user("Q"), assistant(None) | {"tool_calls": [OPENAI_CALL]}, RESULT, assistant("Sown")]}
SHAREGPT = [("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", '{"rows": 3}'), ("gpt", "Sown")]
SHAREGPT = {"conversations": [{"from": role, "value": value} for role, value in SHAREGPT]}
EXPECTED = (
    f'<s>{json.dumps([TOOL])}<|turn|>user\nQ</s><|turn|>assistant\n«sow{{"crop": "rye"}}</s>»'
    '<|turn|>tool\n{"rows": 3}</s><|turn|>assistant\n«Sown</s>»'
)


def with_call(turn, result=RESULT):
    return {"messages": [user("Q"), {"role": "assistant", **turn}, result, assistant("Sown")], "tools": [TOOL]}


def trained(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


def loaded(path, algorithm="sft", template=CALLS, **data):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer, load_data(spec_for(path, algorithm, data), tokenizer, 4096).train


SPELLINGS = {
    "openai": OPENAI | {"tools": [TOOL]},
    "sharegpt": SHAREGPT | {"tools": json.dumps([FUNCTION])},
    "each tool as text": OPENAI | {"tools": [json.dumps(TOOL)]},
    "as pandas writes cells": {"messages": str(OPENAI["messages"]), "tools": str([TOOL])},
    "each message as text": {"messages": list(map(json.dumps, OPENAI["messages"])), "tools": [TOOL]},
    "llama's parameters": with_call({"tool_calls": [{"name": "sow", "parameters": {"crop": "rye"}}]}),
    "langchain's args": with_call({"tool_calls": [{"name": "sow", "args": {"crop": "rye"}, "type": "tool_call"}]}),
    "calls as text": with_call({"tool_calls": json.dumps([CALL])}),
    "a result as an object": with_call({"tool_calls": [CALL]}, {"role": "tool", "content": {"rows": 3}}),
    "openai's functions": {
        "messages": with_call({"function_call": OPENAI_CALL["function"]}, RESULT | {"role": "function"})["messages"],
        "functions": [FUNCTION],
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_tool_data_gives_the_same_tokens_however_it_is_spelled(name, caplog):
    assert tokenized(SPELLINGS[name], template=CALLS, context=4096) == [EXPECTED]
    assert caplog.messages == []


def test_parquet_gives_no_row_the_keys_of_another():
    other = {"name": "reap", "parameters": {"type": "object", "properties": {"day": {"type": "integer", "default": 1}}}}
    rows = [
        with_call({"tool_calls": [CALL]}) | {"chat_template_kwargs": {"mood": None}},
        with_call({"tool_calls": [{"name": "reap", "arguments": {"day": 2}}]})
        | {"tools": [TOOL | {"function": other}]},
    ]
    rows[1]["chat_template_kwargs"] = {"mood": "!"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    tokenizer, (first, _) = loaded("a.parquet", template=CALLS + "{{ mood }}", chatTemplateArgs={"mood": "?"})
    assert shown(tokenizer, first) == [EXPECTED + "?"]


def test_a_null_that_json_spells_out_is_kept():
    (text,) = tokenized(with_call({"tool_calls": [CALL | {"arguments": {"crop": None}}]}), template=CALLS)
    assert trained(text)[0] == 'sow{"crop": null}</s>'


def test_sharegpts_parallel_calls_after_reasoning():
    row = {
        "conversations": [user("Q"), {"from": "function_call", "value": f"<think>Hm</think>{json.dumps([CALL] * 2)}"}]
    }
    assert trained(*tokenized(row, template=CALLS)) == ['<think>Hm</think>sow{"crop": "rye"}sow{"crop": "rye"}</s>']


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "sow", "arguments": {"crop": "rye"}}\n</tool_call><|im_end|>'),
        ("llama3_1", '{"name": "sow", "parameters": {"crop": "rye"}}<|eot_id|>'),
        ("gptoss", ' to=functions.sow<|channel|>commentary json<|message|>{"crop": "rye"}<|call|>'),
        ("gemma4", '<|tool_call>call:sow{crop:<|"|>rye<|"|>}<tool_call|><|tool_response>'),
        ("deepseekv3", 'sow\n```json\n{"crop": "rye"}\n```'),  # it wants the arguments as text
    ],
)
def test_under_published_templates_a_call_is_trained_and_its_result_is_not(name, call):
    template = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(r"<[|\uff5c][^<>\s]+>|<\w+\|>", template.read_text()))))
    row = OPENAI | {"tools": [TOOL | {"function": FUNCTION | {"description": "Sows."}}]}
    spec = spec_for(write_lines("a.jsonl", [row]), "sft", {"chatTemplate": str(template)})
    first, second = trained(*shown(tokenizer, load_data(spec, tokenizer, 4096).train[0]))
    assert call in first
    assert first.endswith(">")
    assert "Sown" in second
    assert "rows" not in first + second


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": "false"}, {"masked": True}]
)
def test_a_turn_that_is_flagged_has_no_loss(flag, caplog):
    talk = [user("Q") | {"weight": 0}, assistant("No") | flag, user("Q"), assistant("Yes") | {"weight": 1}]
    assert trained(*tokenized({"messages": talk})) == ["Yes</s>"]
    assert trained(*tokenized({"messages": [*talk[2:], *talk[:2]]})) == ["Yes</s>"]
    assert caplog.messages == []


def test_rows_with_a_false_label_are_warned_of_and_the_advice_leaves_them_out(caplog):
    rows = [{"prompt": "Q", "completion": text, "label": text == "good"} for text in ("good", "bad", "worse")]
    assert len(understood(write_lines("a.jsonl", rows), "sft")) == len(loaded("a.jsonl")[1]) == 3
    (warning,) = caplog.messages
    assert warning.startswith("a.jsonl, line 2 and 1 more rows: trained on although `label` is false")
    assert "`columns: {label: label}`" in warning
    kept = understood({"path": "a.jsonl", "columns": {"label": "label"}}, "sft")
    assert [row["completion"] for row in kept] == ["good"]


def test_openais_preference_file_is_a_pair_with_its_tools(caplog):
    row = {
        "input": {"messages": [user("Which one is it?")], "tools": [TOOL], "parallel_tool_calls": True},
        "preferred_output": [assistant("This one here")],
        "non_preferred_output": [assistant("That one there")],
    }
    start = f"<s>{json.dumps([TOOL])}<|turn|>user\nWhich one is it?</s><|turn|>assistant\n"
    assert tokenized(row, "dpo", CALLS) == [f"{start}«This one here</s>»", f"{start}«That one there</s>»"]
    assert caplog.messages == []


def test_a_template_may_be_a_file_and_an_edit_of_it_changes_the_fingerprint():
    rows = write_lines("a.jsonl", [{"prompt": "Q"}])
    Path("mine.jinja").write_text("Say {{ messages[0].content }}")
    tokenizer, first = loaded(rows, "grpo", chatTemplate="mine.jinja")
    assert (shown(tokenizer, first[0]), tokenizer.chat_template) == (["<s>Say Q"], "Say {{ messages[0].content }}")
    Path("mine.jinja").write_text("Ask {{ messages[0].content }}")
    assert loaded(rows, "grpo", chatTemplate="mine.jinja")[1].fingerprint != first.fingerprint


PAIR = {"prompt": "Q", "completion": "A"}
THOUGHT = assistant("<think>Weigh it</think>A")


@pytest.mark.parametrize(
    ("record", "settings", "warning"),
    [
        ({"messages": [user("Q"), THOUGHT]}, {"template": WITHOUT_REASONING}, "removes the reasoning of a turn"),
        ({"messages": [user("Q"), assistant("A") | {"reasoning_content": "Hm"}]}, {}, "removes the reasoning"),
        (
            {"messages": [system("Be brief"), user("Q"), assistant("A")]},
            {"template": CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")},
            "leaves out text of a turn with the role `system`",
        ),
        (PAIR | {"tools": [TOOL]}, {}, "the chat template leaves out `tools`"),
        (PAIR | {"tools": [TOOL]}, {"applyChatTemplate": False}, "the model does not see `tools`"),
        (PAIR | {"tools": "[{broken"}, {}, "`tools` is no list of JSON schemas"),
        (PAIR | {"prompt": f"[{user('Q')}\n {user('Q')}]"}, {}, "starts as a conversation but is not valid JSON"),
        ({"messages": [user("Q"), {"from": "function_call", "value": "sow(rye)"}]}, {}, "so it stays plain text"),
        (with_call({"tool_calls": [{"name": "sow", "input": {"rows": 3}}]}), {"template": CALLS}, "not read: `input`"),
        (SHAREGPT, {}, "cannot write calls, so they stay plain text"),
        ({"messages": [user("Q"), assistant("A") | {"tool_calls": [CALL]}]}, {}, "leaves out a tool call"),
        (with_call({"tool_calls": [CALL | {"arguments": "{rye"}]}), {"template": CALLS}, "are not a JSON object"),
        ({"messages": [user("Q") | {"name": "Ann"}, assistant("A")]}, {}, "these keys of a message: `name`"),
        ({"messages": [user("Q"), assistant("A") | {"weight": 0.5}]}, {}, "neither 0 nor 1"),
        (PAIR | {"context": "Rye", "id": "a-1", "notes": "Found in a barn"}, {}, "the loss: `context`, `notes`. Text"),
        ({"question": "Which crop?", "text": "The field is full of rye", "answer": "rye"}, {}, "the loss: `text`"),
        (PAIR | {"images": ["a.png"], "weight": 2}, {"ignoreImages": True}, "the loss: `images`, `weight`"),
        ({"messages": [system("S1"), user("Q"), assistant("A")], "system": "S2"}, {}, "the loss: `system`"),
        (PAIR | {"messages": [user("Quite another question"), assistant("B")]}, {}, "the loss: `messages`"),
        (PAIR | {"choices": ["x", "y"], "hint": "For the reward"}, {"algorithm": "grpo"}, "the loss: `choices`. Text"),
        (PAIR | {"chat_template_kwargs": '{"mood": 1}'}, {}, "`chat_template_kwargs` sets `mood`, which the chat"),
        (PAIR, {"systemPrompt": "prompts/system.txt"}, "looks like a file's name"),
        (
            PAIR,
            {"template": CHAT_TEMPLATE + "{{ enable_thinking }}", "chatTemplateArgs": {"enable_thinkng": False}},
            "sets `enable_thinkng`, which the chat template does not read. Did you mean `enable_thinking`?",
        ),
    ],
)
def test_what_does_not_reach_the_tokens_is_warned_of_also_from_the_cache(record, settings, warning, caplog):
    assert tokenized(record, **settings) == tokenized(record, **settings)
    first, second = caplog.messages
    assert warning in first == second


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (
            {"messages": [user("Q"), THOUGHT, user("Q"), assistant("A")]},
            {"algorithm": "grpo", "template": WITHOUT_REASONING},
        ),
        ({"instruction": "Say it again please", "input": "the quick fox", "output": "the quick fox"}, {}),
        (
            {"question": "What is this then?", "context": "A small field", "answer": "It is rye"},
            {"promptTemplate": "{context} {prompt}"},
        ),
        ({"prompt": "One two three", "messages": [user("One two three"), assistant("Four five six")], "id": 7}, {}),
        ({"chosen": "It is a fine day", "rejected": "It is a poor day"}, {"algorithm": "dpo"}),
        (PAIR | {"weight": "1.0"}, {}),
        ({"instruction": "Name it", "input": "a crop", "output": "Rye", "text": "Task: Name it\na crop\nSay: Rye"}, {}),
        (PAIR | {"tools": "", "system": "", "history": [], "chat_template_kwargs": None}, {}),
    ],
)
def test_a_row_that_is_used_whole_gets_no_warning(record, settings, caplog):
    tokenized(record, **settings)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        (
            {"messages": [user("Q"), assistant("A") | {"weight": 0}]},
            {},
            "line 1: all of its assistant's turns have the",
        ),
        (OPENAI, {}, "line 1: the chat template cannot write its tool call"),
        (with_call({"tool_calls": "sow rye"}), {}, "line 1: its `tool_calls` are no calls"),
        (PAIR, {"chatTemplate": "absent.jinja"}, "`absent.jinja` has no Jinja tags, and cannot be read as a file"),
    ],
)
def test_what_can_only_be_wrong_is_refused(record, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        tokenized(record, **settings)


def test_maps_in_the_templates_arguments_have_the_order_that_a_cluster_gives_them():
    settings = {
        "chatTemplate": "{{ more | tojson }}{{ messages[0].content }}",
        "chatTemplateArgs": {"more": {"b": 1, "a": 2}},
    }
    assert tokenized(PAIR, "grpo", **settings) == ['<s>{"a": 2, "b": 1}Q']


def test_a_split_of_one_file_is_warned_of(caplog):
    assert len(loaded({"path": write_lines("a.jsonl", [PAIR] * 2), "split": "train[:50%]"})[1]) == 2
    assert "spec.data.train[0].split: one file has no splits, so all of it is read" in caplog.text


def test_a_checkpoint_of_the_first_release_still_knows_its_tool_data():
    rows = [SPELLINGS["sharegpt"] | {"label": False}, SPELLINGS["openai"]]
    assert (
        loaded(write_lines("a.jsonl", rows))[1].fingerprint
        == "c66e4332a61ac2f683e03aded50caa41f0a9644030832acbe4f933194e69e694"
    )


@pytest.mark.parametrize(
    ("prompt", "before_chosen", "before_rejected", "warning"),
    [
        ([system("Brief"), user("Q")], [user("Q")], [user("Q")], "what only the prompt has"),
        ([user("Q")], [user("Q")], [], "do not share the turns"),
        ("Q", [system("S1"), user("Q")], [system("S2"), user("Q")], "do not share the turns"),
        ("Q", [user("Q")], [user("Q ")], "do not share the turns"),
        ("Q", [system("S"), user("Q")], [system("S"), user("Q")], None),
    ],
)
def test_transcripts_that_disagree_with_their_prompt_are_warned_of(
    prompt, before_chosen, before_rejected, warning, caplog
):
    sides = {"chosen": [*before_chosen, assistant("A")], "rejected": [*before_rejected, assistant("B")]}
    tokenized({"prompt": prompt} | sides, "dpo")
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_calls_in_consecutive_turns_are_parallel_calls(caplog):
    turns = [{"role": "tool_call", "content": json.dumps(CALL)}] * 2
    apart = {"messages": [user("Q"), *turns, RESULT, assistant("Sown")], "tools": [TOOL]}
    assert tokenized(apart, template=CALLS) == tokenized(with_call({"tool_calls": [CALL] * 2}), template=CALLS)
    assert caplog.messages == []


@pytest.mark.parametrize("key", ["text", "thinking"])
def test_a_thinking_part_is_reasoning_and_keeps_the_fingerprint_of_its_text(key, caplog):
    row = {"messages": [user("Q"), assistant([{"type": "thinking", key: "Hm"}, {"type": "text", "text": "A"}])]}
    template = CALLS.replace(
        "{{ m.content }}", "{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content }}{{ m.content }}"
    )
    assert trained(*tokenized(row, template=template)) == ["(Hm)A</s>"]
    assert caplog.messages == []
    rows = (row, {"messages": [user("Q"), assistant("HmA")]})
    assert len({loaded(write_lines("a.jsonl", [each]))[1].fingerprint for each in rows}) == 1


def test_when_all_rows_are_bad_the_error_gives_the_first_cause_each_time():
    for _ in range(2):
        with pytest.raises(UserError, match=r"all are bad. The first is \S+, line 1: the chat template cannot write"):
            tokenized(OPENAI, badRows="drop")


@pytest.mark.parametrize(("second", "unused"), [("a.jsonl", {"note"}), ("b.jsonl", {"note", "kind", "curt"})])
def test_a_column_that_another_source_reads_from_the_same_rows_is_used(second, unused):
    row = {"prompt": "It is late.", "kind": "I am sorry to hear it.", "curt": "That is not my problem."}
    for name in ("a.jsonl", "b.jsonl"):
        write_lines(name, [row | {"note": "Nobody ever reads this line."}])
    paths = {"kind": "a.jsonl", "curt": second}
    spec = spec_for(
        [{"path": path, "name": name, "columns": {"completion": name}} for name, path in paths.items()], "sft"
    )
    with closing(Rows(spec, sources_of(spec.data, "train"))) as rows:
        assert set(re.findall(r"`(\w+)`", " ".join(rows.notes.warnings()))) == unused
