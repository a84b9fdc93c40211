"""Reads tools and their calls as OpenAI's, ShareGPT's and Parquet files hold them."""

import json
from typing import Any

from rljob_worker.data.values import structured, without_nulls

# In a turn whose text was a call: that text, for templates that cannot write calls.
AS_TEXT = "as_text"

# A tool or a call: a function, bare or in OpenAI's wrapper.
Item = dict[str, Any]
_ARGUMENTS = ("arguments", "parameters", "args")  # as OpenAI, Llama 3.1 and LangChain spell them
_CALL_KEYS = {"name", "arguments", "function", "id", "call_id", "type", "index", "content_type"}


def call_turn(value: Any) -> dict[str, Any]:
    """The fields of the turn for ShareGPT's `function_call`: one call or several, perhaps after some reasoning."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    reasoning, end, rest = text.partition("</think>") if text.lstrip().startswith("<think>") else ("", "", text)
    calls = _items(rest)
    if not calls or not all("name" in function_of(call) for call in calls):
        return {"content": text, AS_TEXT: text}
    return {"content": reasoning + end, "tool_calls": calls, AS_TEXT: text}


def tools_of(columns: dict[str, Any], padded: bool) -> list[Item] | None:
    """From columns in lower case. None if there is something, but no list of tools."""
    request = structured(columns.get("input"))  # OpenAI's preference files
    cells = (columns.get("tools"), columns.get("functions"), isinstance(request, dict) and request.get("tools"))
    cell: Any = next(filter(None, cells), [])
    if (tools := _items(cell)) is None:
        return None
    # In a schema a null can only mean a default or a constant, and in Arrow's objects not even that.
    keep = () if padded and not _is_text(cell) else ("default", "const")
    tools = [without_nulls(tool, keep) for tool in tools]
    return [_with(t, parameters=structured(p)) if (p := function_of(t).get("parameters")) else t for t in tools]


def calls_of(message: dict[str, Any], padded: bool) -> list[Item] | None:
    """With their arguments as objects, where they can be read. None if there is something, but no calls."""
    cell = message.get("tool_calls") or message.get("function_call") or []
    if (calls := _items(cell)) is None:
        return None
    if padded and AS_TEXT not in message and not _is_text(cell):
        calls = without_nulls(calls)
    return list(map(_with_arguments, calls))


def unread_keys(call: Item) -> set[str]:
    """Those that hold something, of a call from `calls_of`."""
    fields = [*call.items(), *function_of(call).items()]
    return {key for key, value in fields if key not in _CALL_KEYS and value not in (None, "", [], {})}


def function_of(item: Item) -> dict[str, Any]:
    inner = item.get("function")
    return inner if isinstance(inner, dict) else item


def wrapped(item: Item) -> Item:
    """Built-in tools, such as {"type": "browser"}, are no functions and stay as they are."""
    if "name" not in item or "function" in item:
        return item
    outer = {key: item[key] for key in ("id",) if key in item}
    return {**outer, "type": "function", "function": {k: v for k, v in item.items() if k not in ("id", "type")}}


def with_text_arguments(call: Item) -> Item:
    arguments = function_of(call)["arguments"]
    return _with(call, arguments=arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))


def _with_arguments(call: Item) -> Item:
    function = function_of(call)
    spelled = next((key for key in _ARGUMENTS if structured(function.get(key))), "arguments")
    renamed = {key: value for key, value in function.items() if key != spelled or key == "arguments"}
    renamed["arguments"] = _as_object(function.get(spelled))
    return renamed if function is call else call | {"function": renamed}


def _as_object(arguments: Any) -> Any:
    value = structured(arguments) or {}
    is_map = isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)  # Arrow's
    return {str(key): item for key, item in value} if is_map else value


def _items(cell: Any) -> list[Item] | None:
    """One object or a list of them. The list or its items may be JSON text."""
    cell = structured(cell)
    items = [structured(item) for item in cell] if isinstance(cell, list) else [cell]
    return items if all(isinstance(item, dict) for item in items) else None


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str) or (isinstance(cell, list) and all(isinstance(item, str) for item in cell))


def _with(item: Item, **fields: Any) -> Item:
    function = function_of(item)
    return item | (fields if function is item else {"function": function | fields})
