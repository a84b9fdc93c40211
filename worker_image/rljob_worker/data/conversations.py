"""Reads conversations in the spellings in use, and finds where a prompt ends."""

import json
import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from rljob_worker.core.records import Conversation, Text
from rljob_worker.data.image_cells import is_image_part
from rljob_worker.data.problems import BadRow
from rljob_worker.data.tools import AS_TEXT, call_turn
from rljob_worker.data.values import as_flag, as_text, by_lower_case, common_length, structured

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bing", "bard", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "tool_response", "function_response"), "tool"),
}
# The keys by which OpenAI and other trainers take the loss off a turn, each with the value that does so.
LOSS_FLAGS = {
    **dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "step_loss_mask"), False),
    "masked": True,
}
# In a turn whose reasoning came as a part of its content: all the parts as one text, which fingerprints count.
ALL_PARTS = "all_parts"
_SPELLED_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", re.IGNORECASE)
_ASSISTANT_TURN = "\n\nAssistant:"
# A transcript in the style of Anthropic's HH data.
TRANSCRIPT = re.compile(r"\s*Human:.*\n\nAssistant:", re.DOTALL)


# Gives the text that stands for an image part.
MarkImage = Callable[[Any], str] | None


def as_text_or_conversation(value: Any, name: str, mark: MarkImage = None) -> Text:
    if isinstance(value, str) and _SPELLED_OUT.match(value):
        value = structured(value)
    if isinstance(value, dict):
        value = value["messages"] if is_request(value) else [value]
    if not isinstance(value, list):
        return as_text(value, name)
    if not value:
        raise BadRow(f"{name} is an empty list. It needs at least one message.")
    return [_message(message, f"message {number} of {name}", mark) for number, message in enumerate(value, 1)]


def is_broken_conversation(text: Text | None) -> bool:
    """Whether a cell stayed text although it starts as a conversation does."""
    return isinstance(text, str) and bool(_SPELLED_OUT.match(text))


def is_request(value: Any) -> bool:
    """Whether it is an object with `messages`, as the `input` of OpenAI's preference files is."""
    return isinstance(value, dict) and isinstance(value.get("messages"), list)


def has_loss(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and all(
        as_flag(message[key]) is not LOSS_FLAGS[key] for key in message.keys() & LOSS_FLAGS
    )


def as_turns(text: Text, role: str) -> Conversation:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def as_plain_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    return "\n\n".join(filter(None, (message.get(AS_TEXT, message["content"]) for message in text)))


def with_parallel_calls(messages: Conversation) -> Conversation:
    """Turns in a row that each hold a call, as ms-swift writes parallel calls, become one turn."""
    joined: Conversation = []
    for message in messages:
        turns = [*joined[-1:], message]
        are_calls = len(turns) == 2 and all(AS_TEXT in turn and "tool_calls" in turn for turn in turns)
        if are_calls and not message["content"] and has_loss(turns[0]) == has_loss(message):
            joined[-1] = message | turns[0] | {"tool_calls": [*turns[0]["tool_calls"], *message["tool_calls"]]}
        else:
            joined.append(message)
    return joined


def assistant_turns(messages: Conversation) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def shared_turns(chosen: Conversation, rejected: Conversation) -> int:
    """How many messages two whole conversations share before an assistant's turn. Each keeps at least one."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return max((index for index in assistant_turns(chosen) if index <= shared), default=shared)


def shared_characters(chosen: str, rejected: str) -> int:
    """Where the prompt of two whole texts ends: after the last shared `Assistant:`, or else the last shared word."""
    shared = chosen[: common_length(chosen, rejected)]
    if _ASSISTANT_TURN in shared:
        return shared.rindex(_ASSISTANT_TURN) + len(_ASSISTANT_TURN)
    if all(text[len(shared) : len(shared) + 1].isspace() or text == shared for text in (chosen, rejected)):
        return len(shared.rstrip())
    last_space = max(shared.rfind(" "), shared.rfind("\n"))
    if last_space < 0:
        return 0 if shared.isascii() else len(shared)  # some scripts have no spaces
    return last_space + (shared[last_space] == "\n")


def _message(value: Any, name: str, mark: MarkImage) -> dict[str, Any]:
    if not isinstance(value := structured(value), dict):
        raise BadRow(f'{name} must be an object such as {{"role": "user", "content": "Hi"}}.')
    # Parquet gives every message the keys of all others, as nulls.
    fields = {key: item for key, item in by_lower_case(value).items() if item is not None}
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if role is None or (content is None and not fields.keys() & {"tool_calls", "function_call"}):
        raise BadRow(f"{name} has no {'role' if role is None else 'content'}. Give it `role` and `content`.")
    if str(role).strip().lower() not in _ROLES:
        raise BadRow(f"{name} has the unknown role `{str(role)[:40]}`. Use system, user, assistant or tool.")
    spelled = role.strip().lower()
    if spelled in _CALL_ROLES and content is not None and "tool_calls" not in fields:
        return {"role": "assistant", **call_turn(content), **fields}
    if _ROLES[spelled] in ("tool", "function", "ipython") and _is_data(content):
        content = json.dumps(content, ensure_ascii=False)
    if _ROLES[spelled] == "assistant" and isinstance(content, list) and any(map(_is_reasoning, content)):
        return {"role": "assistant", **_with_reasoning(content, name), **fields}
    return {"role": _ROLES[spelled], "content": _content(content, name, mark), **fields}


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _with_reasoning(parts: list[Any], name: str) -> dict[str, str]:
    texts = [
        _content(part.get("text") or part.get(part["type"]) if _is_reasoning(part) else [part], name) for part in parts
    ]
    return {
        "content": "".join(text for text, part in zip(texts, parts, strict=True) if not _is_reasoning(part)),
        "reasoning_content": "".join(text for text, part in zip(texts, parts, strict=True) if _is_reasoning(part)),
        ALL_PARTS: "".join(texts),
    }


def _is_data(result: Any) -> bool:
    """Whether a tool's result is neither text nor a list of parts."""
    if isinstance(result, list):
        return any(isinstance(part, dict) and not part.keys() & {"type", "text"} for part in result)
    return isinstance(result, dict)


def _content(content: Any, name: str, mark: MarkImage = None) -> str:
    if not isinstance(content, list):
        return "" if content is None else as_text(content, f"the content of {name}")
    marked = (mark(part) if mark and is_image_part(part) else part for part in content)
    texts = [part.get("text") if isinstance(part, dict) else part for part in marked]
    if None in texts:
        kinds = "neither text nor an image" if mark else "not text, such as an image"
        raise BadRow(f"{name} has a part that is {kinds}. Remove it.")
    return "".join(as_text(text, f"a part of {name}") for text in texts)
