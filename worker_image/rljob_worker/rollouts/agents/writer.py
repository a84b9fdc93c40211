"""Makes token ids of what the model is shown: a conversation's opening, and what lies between two of its turns."""

import copy
import re
from array import array
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, Self

from rljob_worker.core.records import Conversation, Row
from rljob_worker.data.encoding import FORMAT_KEY, leading_token
from rljob_worker.data.problems import BadRow
from rljob_worker.data.template import Template
from rljob_worker.data.values import SEAM, common_length
from rljob_worker.rollouts.agents.call_formats import Tools, call

_MARKER = "TurnEndsHere"
_NO_ROW = Row(0, "", "")


class Writer:
    def __init__(self, tokenizer: Any, end_tokens: Collection[int], note: Callable[[str], None]) -> None:
        self.end_tokens, self._tokenizer = set(end_tokens), tokenizer
        self._template = Template(tokenizer, tokenizer.init_kwargs[FORMAT_KEY]["chat_template_args"], note)
        self._arguments = self._template.arguments(_NO_ROW)
        self._bos, self._anchor = leading_token(tokenizer), tokenizer.eos_token or ""
        self._ends = _any_of(filter(None, tokenizer.convert_ids_to_tokens(list(end_tokens))))
        marks = (mark for mark in {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens} if mark.strip())
        self._mark_starts = re.compile(f"(?={_any_of(marks).pattern}).", re.DOTALL)

    def for_row(self, row: Row) -> Self:
        """With the row's own `chat_template_kwargs`."""
        own = copy.copy(self)
        own._arguments = self._template.arguments(row)
        return own

    def shows(self, tools: Tools) -> bool:
        with suppress(BadRow):
            text = self.render([{"role": "user", "content": "Q"}], tools)
            return self._template.reads("tools") and all(tool["function"]["name"] in text for tool in tools)
        return False

    def render(self, messages: Conversation, tools: Tools, to_go_on: bool = True) -> str:
        mode = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        arguments = self._arguments | {"tools": tools or None}
        return self._template.render(self._template.messages(messages, _NO_ROW), arguments, **{mode: to_go_on})

    def opening(self, messages: Conversation, tools: Tools, authored: Conversation) -> array:
        """`authored` is the start that the job's author wrote, which alone may spell control tokens."""
        starts = [message["content"] for message in authored] + [""] * len(messages)
        first, *rest = self.render(list(map(self._defused, messages, starts)), tools).split(SEAM)
        ids = self._encode(first)
        bos = [self._bos] if self._bos is not None and ids[:1] != [self._bos] else []
        return array("i", bos + ids) + self._continued(self._anchor, rest)

    def glue(self, reply: dict[str, Any], last_token: int, news: Conversation, tools: Tools) -> array | None:
        """What follows a sampled turn, up to the next. None if the template does not show where that turn ends.

        The history stands in as one question and one turn, so a turn costs its own length.
        """
        calls = reply.get("tool_calls", [])
        stand_in = {"role": "assistant", "content": "" if calls else _MARKER}
        if calls:
            *others, last = (each | call(each["function"]["name"], {"key": "text"}) for each in calls)
            stand_in["tool_calls"] = [*others, last | call(last["function"]["name"], {"key": _MARKER})]  # type: ignore[assignment]
        history = [{"role": "user", "content": "Q"}, stand_in]
        news = [self._defused(message, "") for message in news]
        after, other = (
            self.render([*history, first, *news[1:]], tools).partition(_MARKER)[2]
            for first in (news[0], news[0] | {"content": "1" if news[0]["content"].lstrip()[:1] == "0" else "0"})
        )
        end = self._ends.search(after, 0, common_length(after, other))
        if end and last_token in self.end_tokens:
            return self._continued(end[0], after[end.end() :].split(SEAM))
        if after and not calls and last_token not in self.end_tokens:  # the template's own end is added
            return self._continued(self._anchor, after.split(SEAM))
        return None

    def _defused(self, message: dict[str, Any], authored: str) -> dict[str, Any]:
        """With a seam within each control token that its text spells."""
        if message["role"] == "assistant":
            return message
        kept = authored if message["content"].startswith(authored) else ""
        defused = message | {"content": kept + self._mark_starts.sub(rf"\g<0>{SEAM}", message["content"][len(kept) :])}
        return defused | {
            key: self._mark_starts.sub(rf"\g<0>{SEAM}", message[key]) for key in message.keys() & {"name"}
        }

    def _continued(self, anchor: str, pieces: list[str]) -> array:
        """Each follows a token, since some tokenizers put a space before a text's start."""
        ids = array("i")
        for piece in pieces:
            ids.extend(self._encode(anchor + piece)[bool(anchor) :])
            anchor = self._anchor
        return ids

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids


def _any_of(texts: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
