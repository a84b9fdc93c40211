"""Which tokens a row becomes, and which of them have a loss."""

from itertools import groupby

import pytest

from rljob_api.errors import UserError
from rljob_worker.data.loading import load_data
from tests.data.helpers import assistant, spec_for, system, user, write_lines
from tests.support.tiny import BOS, CHAT_TEMPLATE, EOS, tiny_tokenizer

TALK = [system("S"), user("Q1"), assistant("Q1"), user("Q2"), assistant("A2")]
OPEN = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
# Each template, with the stretches of TALK that must have a loss.
TEMPLATES = {
    "plain": (CHAT_TEMPLATE, ["Q1</s>", "A2</s>"]),
    "generation markers that leave out the end token": (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>\n{% endfor %}" + OPEN,
        ["Q1</s>", "A2</s>"],
    ),
    "an end of turn that is not EOS": (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }} <|spare0|>\n{% endfor %}" + OPEN,
        ["Q1 <|spare0|>", "A2 <|spare0|>"],
    ),
    "thinking in the last turn only": (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ '<think></think>' if loop.last and m.role == 'assistant' }}"
        "{{ m.content }}</s>{% endfor %}" + OPEN,
        ["Q1</s>", "<think></think>A2</s>"],
    ),
    "a generation prompt that finished turns lack": (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n<think>{% endif %}",
        ["Q1</s>", "A2</s>"],
    ),
    "no generation prompt": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}",
        ["Q1</s>", "A2</s>"],
    ),
    "no end token": ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", ["Q1", "A2\n</s>"]),
    "none": (None, [" Q1</s>", " A2</s>"]),
}


def tokenized(record, algorithm="sft", template=CHAT_TEMPLATE, context=512, **data):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    example = load_data(spec_for(write_lines("a.jsonl", [record]), algorithm, data), tokenizer, context).train[0]
    return shown(tokenizer, example)


def shown(tokenizer, example):
    """Each sequence as text, with the tokens that have a loss between « and »."""
    return [
        "".join(
            ("«{}»" if loss else "{}").format(tokenizer.decode([token for token, _ in run]))
            for loss, run in groupby(zip(s.ids, s.loss_mask, strict=True), key=lambda pair: pair[1])
        )
        for s in example.sequences
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_assistant_turn_has_a_loss_with_its_end_token(name):
    template, expected = TEMPLATES[name]
    (text,) = tokenized({"messages": TALK}, template=template)
    assert [part.partition("»")[0] for part in text.split("«")[1:]] == expected


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, CHAT_TEMPLATE.removeprefix("{{ bos_token }}"), None])
@pytest.mark.parametrize("prompt", ["Q", "<s>Q", "<s><|turn|>user\nQ</s>", [user("Q")]])
@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_there_is_exactly_one_bos(template, prompt, algorithm):
    (text,) = tokenized({"prompt": prompt, "completion": "A"}, algorithm, template)
    assert text.startswith("<s>")
    assert text.count("<s>") == 1


@pytest.mark.parametrize("completion", ["A", "A</s>"])
def test_the_final_eos_has_a_loss_although_it_also_pads(completion):
    tokenizer = tiny_tokenizer(chat=False)
    assert tokenizer.pad_token_id == EOS
    spec = spec_for(write_lines("a.jsonl", [{"prompt": "Q", "completion": completion}]), "sft")
    (sequence,) = load_data(spec, tokenizer, 512).train[0].sequences
    assert sequence.ids == [BOS, *tokenizer.convert_tokens_to_ids(["Q", "A"]), EOS]
    assert sequence.loss_mask == [False, False, True, True]


def test_plain_text_gets_the_template_unless_that_is_turned_off():
    row = {"prompt": "Q", "completion": " A"}
    assert tokenized(row, "grpo") == ["<s><|turn|>user\nQ</s>\n<|turn|>assistant\n"]
    assert tokenized(row) == ["<s><|turn|>user\nQ</s>\n<|turn|>assistant\n« A</s>»\n"]
    assert tokenized(row, applyChatTemplate=False) == tokenized(row, template=None) == ["<s>Q« A</s>»"]


def test_text_that_is_no_question_is_never_wrapped():
    assert tokenized({"text": "Once"}) == ["<s>«Once</s>»"]
    assert tokenized({"chosen": "It is a", "rejected": "It is b"}, "dpo") == ["<s>It is« a</s>»", "<s>It is« b</s>»"]


def test_turns_in_a_prompt_have_no_loss():
    (text,) = tokenized({"prompt": TALK[:-1], "completion": TALK[-1:]})
    assert text.endswith("«A2</s>»\n")
    assert text.count("«") == 1


def test_a_prompt_that_ends_in_an_assistants_turn_is_continued():
    assert tokenized({"prompt": [user("Q"), assistant("So")]}, "grpo")[0].endswith("assistant\nSo")


def test_a_template_of_the_jobs_own_gets_its_arguments_and_the_rows_tools():
    template = "{{ mood }} {{ tools[0].name }} {{ messages[0].content }}"
    row = {"prompt": "Q", "tools": [{"name": "add"}]}
    assert tokenized(row, "grpo", chatTemplate=template, chatTemplateArgs={"mood": "glad"}) == ["<s>glad add Q"]


def test_a_row_that_the_template_refuses_names_its_line():
    with pytest.raises(UserError, match=r"a.jsonl, line 1: the chat template refuses it: no system role"):
        tokenized({"messages": TALK}, template="{{ raise_exception('no system role') }}")


@pytest.mark.parametrize(
    ("algorithm", "record", "expected"),
    [
        ("grpo", {"prompt": "0123456789"}, ["<s>3456789"]),
        ("sft", {"prompt": "0123456789", "completion": "a"}, ["<s>56789«a</s>»"]),
        ("sft", {"prompt": "0", "completion": "abcdefghij"}, ["<s>0«abcdef»"]),
        ("dpo", {"prompt": "0123456789", "chosen": "abcdefgh", "rejected": "z"}, ["<s>789«abcd»", "<s>789«z</s>»"]),
    ],
)
def test_truncation_keeps_the_end_of_the_prompt_and_the_start_of_the_reply(algorithm, record, expected):
    assert tokenized(record, algorithm, None, maxTokens=8, overlong="truncate") == expected
