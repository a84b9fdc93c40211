"""A tiny real model that has been taught to call `step(n=DIGIT)` in every turn, and an agent's job around it."""

import functools
import random
import shutil
import string
import tempfile
from pathlib import Path

import torch
import transformers

from tests.support.jobs import write_rows
from tests.support.tiny import tiny_model, tiny_tokenizer

# As Qwen3's does, it leaves out the reasoning of earlier turns.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{% if message.reasoning_content and loop.last %}<think>{{ message.reasoning_content }}"
    "</think>{% endif %}{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>"
    "{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# A token for each stretch that never varies, so that a few updates teach it.
_WORDS = ["<think>", "</think>", "<tool_call>", '{"name": "step", "arguments": {"n": ', "}}", "</tool_call>"]
_UPDATES = 150


@functools.cache
def _trained():
    folder = tempfile.TemporaryDirectory(prefix="rljob-test-")
    torch.manual_seed(0)
    tokenizer, chance = tiny_tokenizer(), random.Random(0)
    tokenizer.add_tokens(_WORDS)
    tokenizer.chat_template = TEMPLATE
    tiny_model(folder.name, hidden_size=128, head_dim=32, initializer_range=0.02, vocab_size=len(tokenizer),
               max_position_embeddings=4096)  # fmt: skip
    tokenizer.save_pretrained(folder.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder.name)
    optimizer = torch.optim.AdamW(model.parameters())
    length = len(tokenizer.encode(_turn(chance), add_special_tokens=False))
    for step in range(_UPDATES):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / _UPDATES)
        size, turns = chance.randrange(1, 20), chance.randrange(4)
        inputs = torch.tensor([tokenizer.encode(_conversation(chance, size, turns)) for _ in range(4)])
        model(inputs, labels=inputs.index_fill(1, torch.arange(inputs.shape[1] - length), -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder.name)
    return folder


def _conversation(chance, size, turns):
    texts = ("".join(chance.choices(string.ascii_letters + string.digits + " .;:", k=size)) for _ in range(turns + 1))
    return "\n".join(f"<|turn|>tool\n{text}</s>\n<|turn|>assistant\n{_turn(chance)}" for text in texts)


def _turn(chance):
    return "<think>{}</think>{}{}{}{}{}</s>".format(
        chance.choice("ab"), *_WORDS[2:4], chance.randrange(10), *_WORDS[4:]
    )


def agent_spec(folder, agent, **fields):
    """Two steps of two rows, with episodes of four turns."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # workers are forks of this process, which an OpenMP pool would not survive
    model = shutil.copytree(_trained().name, Path(folder, "caller"), dirs_exist_ok=True)
    torch.set_num_threads(threads)
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"Row {number}.", "goal": number} for number in range(6)])
    spec = {
        "algorithm": {"name": "grpo", "samplesPerPrompt": 3},
        "agent": {"maxTurns": 4} | agent,
        "models": {"actor": {"path": str(model), "optimizer": {"learningRate": 1e-4}}},
        "data": {"train": [{"path": rows}]},
        "sampling": {"maxNewTokens": 16, "temperature": 0.5},
        "logging": {"samplesPerStep": 64},
        "batchSize": 2,
        "steps": 2,
    }
    return spec | fields


def assert_trained_in_context(result, turns=4):
    """Every step updated the model, on tokens that it scores as the generator did."""
    for line in (line for line in result.metrics if line["step"]):
        assert line["agent/ended_by/broken"] == 0, result.status.warnings
        assert line["agent/turns"] >= turns and line["updates"] and line["grad_norm"] > 0
        assert line["logprob_mismatch_max"] < 1e-3
