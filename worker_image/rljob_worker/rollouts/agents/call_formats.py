"""Reads the calls in a model's text, for tokenizers that bring no parser.

Arguments that cannot be read stay text, so that whoever runs the call can tell the model of its mistake.
"""

import json
import re
from collections.abc import Callable
from typing import Any

Call = dict[str, Any]
Tools = list[dict[str, Any]]
# Gives the text apart from its calls, and those.
Format = Callable[[str, Tools], tuple[str, list[Call]]]

UNNAMED = "unknown"
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def call(name: str, arguments: Any) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def hermes(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """JSON between tags, as Qwen 2.5 and 3 write it too."""
    return _TAGGED.sub("", text), [_from_json(inner.strip()) for inner in _TAGGED.findall(text)]


def qwen_xml(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """A tag for each argument, as Qwen3-Coder and Qwen3.5 write it."""
    return _TAGGED.sub("", text), [_from_tags(inner, tools) for inner in _TAGGED.findall(text)]


def llama(text: str, tools: Tools) -> tuple[str, list[Call]]:
    """One bare object. An answer in JSON that names no tool is no call."""
    bare = text.strip().removeprefix("<|python_tag|>").strip()
    is_call = bare.startswith("{") and _NAME.search(bare) and re.search(r'"(parameters|arguments)"\s*:', bare)
    return ("", [_from_json(bare)]) if is_call else (text, [])


FORMATS: tuple[Format, ...] = (hermes, qwen_xml, llama)


def _from_json(text: str) -> Call:
    written = as_value(text)
    if not isinstance(written, dict) or not isinstance(written.get("name"), str):
        return call(found[1] if (found := _NAME.search(text)) else UNNAMED, text if written is text else repr(written))
    arguments = written.get("arguments", written.get("parameters", {}))
    arguments = as_value(arguments) if isinstance(arguments, str) else arguments
    return call(written["name"], arguments if isinstance(arguments, dict | str) else json.dumps(arguments))


def _from_tags(text: str, tools: Tools) -> Call:
    if not (found := _FUNCTION.fullmatch(text)):
        return call(UNNAMED, text)
    name, inner = found.groups()
    if _PARAMETER.sub("", inner).strip():
        return call(name, inner)
    schema: dict[str, Any] = next((t["function"] for t in tools if t.get("function", {}).get("name") == name), {})
    kinds = {key: each.get("type") for key, each in schema.get("parameters", {}).get("properties", {}).items()}

    def typed(key: str, value: str) -> Any:
        if "string" in (kinds.get(key) or ()):
            return value
        return {"True": True, "False": False, "None": None}.get(value, as_value(value))

    return call(name, {key: typed(key, value) for key, value in _PARAMETER.findall(inner)})


def as_value(text: str) -> Any:
    """Line breaks within a string pass, as models write code that way."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(text, strict=False, parse_constant=refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # it must be fit for the log and the tokenizer
    except (ValueError, RecursionError):
        return text
    return value
