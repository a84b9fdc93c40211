"""Finds what a row holds and the model would never see."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rljob_worker.core.records import Row
from rljob_worker.data.conversations import LOSS_FLAGS, as_plain_text, is_request
from rljob_worker.data.image_places import without_image_columns
from rljob_worker.data.tools import function_of
from rljob_worker.data.values import IMAGE_PLACE, as_flag, by_lower_case, structured

_OTHER_TEMPLATE = "Set data.chatTemplate to one that keeps it."
# Templates rewrite these, and the space around them.
_TAGS = re.compile(rf"</?\|?\w+\|?>|\[/?[A-Z_]+\]|{IMAGE_PLACE}")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_BOOKKEEPING = {"role", "content", "tool_calls", "id", "tool_call_id", *LOSS_FLAGS}
# Columns that are meant for the model, or for its loss, whatever they hold.
_INPUTS = {
    *("context", "input", "passage", "document", "documents", "choices", "options"),
    *("system", "system_prompt", "history", "image", "images", "video", "videos", "audio", "audios"),
}
_LOSS_COLUMNS = {"weight", "sample_weight", "margin", "completion_mask", "assistant_masks", "loss_mask"}
_FOR_THE_TEMPLATE = {"tools", "functions", "chat_template_kwargs"}
_PROSE = re.compile(r"\S\s+\S+\s+\S|[^\W\x00-\u2e7f]{8}")  # three words, or as much in a script without spaces


def unused_columns(row: Row, replies: list[Any]) -> Iterator[str]:
    """With no replies the algorithm samples, and columns are there for the rewards."""
    seen = ["".join(_texts([row.prompt, reply])) for reply in replies or [None]]
    seen = [text.replace("<image>", "") for text in seen] if row.images else seen
    for name, cell in by_lower_case(without_image_columns(row)).items():
        if replies and name in _LOSS_COLUMNS and cell not in (None, "") and not as_flag(cell):
            yield name
        elif name in _INPUTS or (replies and name not in _FOR_THE_TEMPLATE):
            if isinstance(cell, str) and any(cell.strip() in text for text in seen):
                continue
            if isinstance(cell, str) and name not in _INPUTS and _repeats_the_row(cell, row, replies):
                continue
            value = structured(cell)
            value = value["messages"] if is_request(value) else value
            value = list(map(structured, value)) if isinstance(value, list) else value
            texts = (text.replace("<image>", "") if row.images else text for text in _texts(value))
            pieces = (piece for piece in texts if _PROSE.search(piece) or (name in _INPUTS and not _is_talk(value)))
            if any(all(piece.strip() not in text for text in seen) for piece in pieces):
                yield name


def lost_in_template(message: dict[str, Any], text: str, has_loss: bool) -> Iterator[str]:
    """`text` is where the message should be. Templates drop the reasoning of earlier turns by design."""
    role, reasoning, content = message["role"], "", message["content"]
    if role == "assistant":
        reasoning, _, content = content.rpartition("</think>")
    if has_loss and not all(_is_in(piece, text) for piece in _texts([reasoning, *map(message.get, _REASONING)])):
        yield f"the chat template removes the reasoning of a turn that is trained. {_OTHER_TEMPLATE}"
    if not _is_in(content, text):
        yield f"the chat template leaves out text of a turn with the role `{role}`. {_OTHER_TEMPLATE}"
    functions = [function_of(call) for call in message.get("tool_calls", ())]
    if not all(
        _is_in(piece, text) for piece in _texts([[f.get("name"), structured(f.get("arguments"))] for f in functions])
    ):
        yield f"the chat template leaves out a tool call. {_OTHER_TEMPLATE}"


def further_keys(message: dict[str, Any]) -> set[str]:
    """A tool's name in its result repeats the call's."""
    known = {*_BOOKKEEPING, *_REASONING, *(("name",) if message["role"] == "tool" else ())}
    return {key for key, value in message.items() if key not in known and value not in ("", [], {})}


def _repeats_the_row(cell: str, row: Row, replies: list[Any]) -> bool:
    """Whether it has the prompt and ends with the reply, as Alpaca's `text` does."""
    lines = filter(str.strip, as_plain_text(row.prompt).splitlines())
    endings = tuple(filter(None, (_TAGS.sub("", as_plain_text(reply)).strip() for reply in replies)))
    return _TAGS.sub("", cell).rstrip().endswith(endings) and any(line in cell for line in lines)


def _is_in(content: str, text: str) -> bool:
    if content in text:
        return True
    pieces = [piece.strip() for piece in _TAGS.split(content)]
    return all(
        piece in text
        or any(json.dumps(piece, ensure_ascii=escaped)[1:-1] in text for escaped in (False, True))
        or repr(piece)[1:-1] in text
        for piece in pieces
    )


def _is_talk(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
