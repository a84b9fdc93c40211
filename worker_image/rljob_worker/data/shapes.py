"""Recognises the shapes that datasets come in, and makes a Row of a record."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rljob_api.errors import suggest
from rljob_api.spec.algorithm import RowKind
from rljob_api.spec.data import TEMPLATE_PART, TEXT_COLUMNS, DataSpec
from rljob_worker.core.records import Row, Text
from rljob_worker.data import conversations
from rljob_worker.data.column_names import COLUMN_NAMES, KNOWN_COLUMNS
from rljob_worker.data.conversations import MarkImage, as_text_or_conversation, as_turns
from rljob_worker.data.image_places import MARK, RowImages, without_image_columns
from rljob_worker.data.problems import BadRow
from rljob_worker.data.values import ArrowRecord, as_text, by_lower_case, look_up, structured

_ANSWERS = COLUMN_NAMES["answer"]
_REPLIES: dict[RowKind, tuple[str, ...]] = {"prompt": (), "completion": ("completion",), "pair": ("chosen", "rejected")}


class _Cells:
    """A record's values under our names."""

    def __init__(self, record: dict[str, Any], mapping: dict[str, str], mark: MarkImage) -> None:
        self.record, self._mark = record, mark
        self.mapped = {ours: self.named(theirs, f"columns.{ours}") for ours, theirs in mapping.items()}
        claimed = {theirs.strip().lower() for theirs in mapping.values()}
        lowered = by_lower_case(record)
        self.free = {name: value for name, value in lowered.items() if value is not None and name not in claimed}
        self.answers = lowered

    def named(self, column: str, by: str) -> Any:
        try:
            return look_up(self.record, column)
        except KeyError:
            raise BadRow(f"has no column `{column}`, which {by} names. {suggest(column, self.record)}") from None

    def name_of(self, ours: str) -> str | None:
        return ours if ours in self.mapped else next((name for name in COLUMN_NAMES[ours] if name in self.free), None)

    def get(self, ours: str) -> Text | None:
        name = self.name_of(ours)
        value = self.mapped[ours] if ours in self.mapped else self.free.get(name or "")
        return None if value is None else as_text_or_conversation(value, f"`{name}`", self._mark)

    def text(self, name: str) -> str:
        return as_text(self.free.get(name, ""), f"`{name}`")

    def answer(self) -> Any:
        verl = structured(self.answers.get("reward_model"))
        found = [verl.get("ground_truth") if isinstance(verl, dict) else None, *map(self.answers.get, _ANSWERS)]
        value = self.mapped.get("answer", next((value for value in found if value not in (None, "")), None))
        if value is None or isinstance(value, list | dict):
            return value
        return as_text(value, "`answer`") or None

    def lacks(self, ours: str) -> BadRow:
        has = ", ".join(f"`{name[:40]}`" for name in list(self.record)[:20]) or "none"
        return BadRow(
            f"has no {ours}. Its columns are: {has}. Fill it in, or name its column with `columns: {{{ours}: NAME}}`."
        )


@dataclass
class _Parts:
    prompt: Text | None
    completion: Text | None
    chosen: Text | None
    rejected: Text | None
    verbatim: bool = False


@dataclass(frozen=True)
class Shapes:
    data: DataSpec
    kind: RowKind
    mapping: dict[str, str]
    needs_prompt: bool = True  # a reward model can rank texts that share nothing
    note: Callable[[str], None] = lambda doubt: None
    agent_opens: bool = False  # an environment or a program can write the prompt

    def understand(
        self, record: dict[str, Any], number: int, source: str, where: str, images: RowImages | None = None
    ) -> Row:
        cells = _Cells(record, self.mapping, images.mark if images else None)
        parts = _Parts(_prompt(cells), cells.get("completion"), cells.get("chosen"), cells.get("rejected"))
        self._split_conversation(parts, cells)
        given = parts.prompt
        _split_pair(parts, has_prompt=given is not None or self.data.prompt_template is not None)
        self._check_pair(parts, given)
        if self.data.prompt_template:
            parts.prompt = self._templated(parts.prompt, cells)
        self._fill_in(parts, cells)
        prompt = self._checked_prompt(parts, cells)
        verbatim = parts.verbatim or (isinstance(prompt, str) and bool(conversations.TRANSCRIPT.match(prompt)))
        prompt = prompt if verbatim else self._with_context(prompt, cells)
        completion, chosen, rejected = (
            _like(prompt, text) for text in (parts.completion, parts.chosen, parts.rejected)
        )
        columns = record | cells.mapped
        answer, padded = cells.answer(), isinstance(record, ArrowRecord)
        row = Row(number, source, prompt, completion, chosen, rejected, answer, columns, verbatim, where, padded)
        return images.placed(row, record, self.mapping, _REPLIES[self.kind]) if images else row

    def _split_conversation(self, parts: _Parts, cells: _Cells) -> None:
        """A whole conversation beats a plain `prompt` column, which datasets keep beside it as a summary."""
        overruled = parts.prompt is not None and ("prompt" in self.mapping or parts.completion is not None)
        messages = None if overruled and "messages" not in self.mapping else cells.get("messages")
        if messages is None or messages == "":
            return
        if isinstance(messages, str):
            raise BadRow(f"`{cells.name_of('messages')}` must be a list of messages, each with a role and content.")
        turns = conversations.assistant_turns(messages)
        if turns and self.kind == "completion" and parts.completion is None and parts.chosen is None:
            end = turns[0]
        else:
            end = len(messages) - (messages[-1]["role"] == "assistant")
        parts.prompt = messages[:end]
        if parts.completion is None and parts.chosen is None:
            parts.completion = messages[end:] or None

    def _check_pair(self, parts: _Parts, given: Text | None) -> None:
        """`given` is the row's own prompt, which what two transcripts share may have replaced."""
        kept = conversations.as_plain_text(parts.prompt or "")
        if given is not parts.prompt and any(t["content"].strip() not in kept for t in as_turns(given or "", "user")):
            self.note(
                "`chosen` and `rejected` are whole transcripts, so what only the prompt has, such as a system turn, "
                "is left out. Put it into both, or keep only the replies in them."
            )
        openings = {side[0]["role"] for side in (parts.chosen, parts.rejected) if isinstance(side, list)}
        if self.kind == "pair" and openings - {"assistant"} and (self.needs_prompt or given is not None):
            self.note(
                "`chosen` and `rejected` do not share the turns before their replies. Those follow the prompt, so they "
                "may repeat it, and the replies may have different contexts. Keep only the replies in them."
            )

    def _templated(self, prompt: Text | None, cells: _Cells) -> Text:
        """In a conversation, the template rewrites the last user's turn."""
        turns = as_turns(prompt or "", "user")
        last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
        if last is None:
            raise BadRow("has no user's turn for data.promptTemplate to rewrite.")

        def fill(part: re.Match[str]) -> str:
            column = part["column"]
            if column is None:
                return part["escaped"]
            if column == "prompt" and prompt is not None:
                return str(turns[last]["content"])
            by = f"data.promptTemplate (write {{{{{column}}}}} for the braces themselves)"
            return as_text(cells.mapped[column] if column in cells.mapped else cells.named(column, by), f"`{column}`")

        text = TEMPLATE_PART.sub(fill, self.data.prompt_template or "")
        if not isinstance(prompt, list):
            return text
        if not MARK.search(text):  # the turn keeps its images
            text = "".join(mark[0] for mark in MARK.finditer(turns[last]["content"])) + text
        return [*turns[:last], turns[last] | {"content": text}, *turns[last + 1 :]]

    def _fill_in(self, parts: _Parts, cells: _Cells) -> None:
        """What the algorithm needs, from other columns that can stand for it."""
        if parts.prompt is None and isinstance(text := cells.get("text"), str):
            if self.kind == "completion" and parts.completion is None:
                parts.prompt, parts.completion, parts.verbatim = "", text, True
            else:
                parts.prompt = text
        if self.kind == "completion" and parts.completion is None and "completion" not in self.mapping:
            if parts.chosen is not None:
                parts.completion = parts.chosen
            elif (worked := cells.text("solution") or cells.answer()) is not None:
                parts.completion = as_text_or_conversation(worked, "`answer`")

    def _checked_prompt(self, parts: _Parts, cells: _Cells) -> Text:
        if self.agent_opens and not parts.prompt:
            return ""
        if parts.prompt is None and not (self.kind == "pair" and not self.needs_prompt):
            raise cells.lacks("prompt")
        for needed in _REPLIES[self.kind]:
            text = getattr(parts, needed)
            if text is None:
                raise cells.lacks(needed)
            if isinstance(text, list) and not conversations.assistant_turns(text):
                raise BadRow(f"`{needed}` has no assistant's turn, so there is nothing to learn from.")
            if isinstance(text, list) and not any(map(conversations.has_loss, text)):
                raise BadRow("all of its assistant's turns have the weight 0. Remove it, or set data.badRows: drop.")
        prompt = parts.prompt or ""
        if not conversations.as_plain_text(prompt).strip():
            whole_text = parts.verbatim and conversations.as_plain_text(parts.completion or "").strip()
            if not whole_text and self.needs_prompt:
                raise BadRow("its prompt is empty. Fill it in, or remove the row.")
            parts.verbatim = isinstance(parts.chosen or "", str)
        return prompt

    def _with_context(self, prompt: Text, cells: _Cells) -> Text:
        """Adds a system prompt and Alpaca's earlier turns."""
        turns = as_turns(prompt, "user") if prompt or self.agent_opens else []
        history = cells.free.get("history")
        earlier = [
            {"role": role, "content": as_text(text, "`history`")}
            for pair in (history if isinstance(history, list) else ())
            if isinstance(pair, list) and len(pair) == 2
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        system = cells.get("system") or self.data.system_prompt
        if system and not any(turn["role"] in ("system", "developer") for turn in turns):
            earlier = [*as_turns(system, "system"), *earlier]
        return [*earlier, *turns] if earlier or not turns else prompt


def _prompt(cells: _Cells) -> Text | None:
    prompt = cells.get("prompt")
    if cells.name_of("prompt") == "instruction" and isinstance(prompt, str) and cells.text("input").strip():
        return f"{prompt}\n\n{cells.text('input')}"
    return prompt


def _split_pair(parts: _Parts, has_prompt: bool) -> None:
    """Takes the prompt out of a `chosen` and a `rejected` that are whole transcripts."""
    chosen, rejected = parts.chosen, parts.rejected
    if isinstance(chosen, list) and isinstance(rejected, list):
        end = conversations.shared_turns(chosen, rejected)
        if end and (not has_prompt or chosen[0]["role"] != "assistant"):
            parts.prompt, parts.chosen, parts.rejected = chosen[:end], chosen[end:], rejected[end:]
    elif isinstance(chosen, str) and isinstance(rejected, str):
        whole = not has_prompt or conversations.TRANSCRIPT.match(chosen)
        if whole and (end := conversations.shared_characters(chosen, rejected)):
            parts.prompt, parts.chosen, parts.rejected = chosen[:end], chosen[end:], rejected[end:]
            parts.verbatim = True


def _like(prompt: Text, reply: Text | None) -> Text | None:
    """A conversation's reply is a conversation."""
    return as_turns(reply, "assistant") if isinstance(prompt, list) and reply is not None else reply


def replies_of(row: Row, kind: RowKind) -> list[Text | None]:
    """What the algorithm trains on after the prompt."""
    return [getattr(row, name) for name in _REPLIES[kind]]


def as_understood(row: Row) -> dict[str, Any]:
    """What a row means, the same for every way of writing its file."""
    parts = {name: getattr(row, name) for name in ("prompt", "completion", "chosen", "rejected", "answer")}
    shown = {name: value for name, value in parts.items() if value is not None}
    if row.images:
        shown["images"] = [
            {"sha256": image.digest.hex(), "in": name, "turn": turn, "at": offset}
            for image, (name, turn, offset) in zip(row.images, row.image_places, strict=True)
        ]
    cells = by_lower_case(without_image_columns(row))
    columns = {name: value for name, value in sorted(cells.items()) if value not in (None, "")}
    text = "\n".join(conversations.as_plain_text(part) for part in (row.prompt, row.completion) if part)
    used = {*TEXT_COLUMNS, *COLUMN_NAMES["messages"], next((name for name in _ANSWERS if name in columns), "answer")}
    used |= {name for name in columns.keys() & KNOWN_COLUMNS - set(_ANSWERS) if str(columns[name]) in text}
    others = {name: value for name, value in columns.items() if name not in used}
    return shown | ({"columns": others} if others else {})
