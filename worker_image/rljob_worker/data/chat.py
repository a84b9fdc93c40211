"""Renders conversations with a chat template, and finds the assistant's turns in the text."""

import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from rljob_worker.core.records import Conversation, Row
from rljob_worker.data.conversations import LOSS_FLAGS, has_loss
from rljob_worker.data.notes import Notes
from rljob_worker.data.omissions import further_keys, lost_in_template
from rljob_worker.data.problems import BadRow
from rljob_worker.data.template import Template
from rljob_worker.data.tools import function_of, unread_keys
from rljob_worker.data.values import as_flag, common_length

_STAND_IN, _RESULT = "\ue000turn\ue001", "ResultStandIn"
_STAND_IN_TURN = {"role": "assistant", "content": _STAND_IN}

Span = tuple[int, int]
_Render = Callable[[Conversation, bool], str]


class Chat:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any], notes: Notes, in_parts: bool = False) -> None:
        self._tokenizer, self._notes = tokenizer, notes
        self._template = Template(tokenizer, arguments, notes.add, in_parts)
        self._end_of_text = tokenizer.eos_token or ""
        marks = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        longest_first = sorted((mark for mark in marks if mark.strip()), key=len, reverse=True)
        self._marks = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._end_of_turn = re.compile(rf"\s*(?:{self._marks.pattern})")

    def is_rendered(self, text: str) -> bool:
        """Whether a prompt went through the template already, as some datasets' prompts have."""
        first = self._marks.match(text)
        return first is not None and (first[0] == self._tokenizer.bos_token or len(self._marks.findall(text)) > 1)

    def prompt(self, messages: Conversation, row: Row) -> str:
        """A prompt that ends with an assistant's turn is continued within that turn."""
        messages, arguments = self._template.messages(messages, row), self._template.arguments(row)
        mode = "continue_final_message" if messages[-1]["role"] == "assistant" else "add_generation_prompt"
        text = self._template.render(messages, arguments, **{mode: True})
        self._check(messages, arguments, text, {})
        return text

    def exchange(self, prompt: Conversation, reply: Conversation, row: Row) -> tuple[str, list[Span]]:
        """The whole text, and where the reply's turns with a loss are, each with its end token.

        A turn is found by rendering the conversation with a stand-in for it. That needs no generation markers, and
        holds for templates that write a turn differently once others follow it.
        """
        prompt, reply = self._template.messages(prompt, row), self._template.messages(reply, row)
        messages, arguments = [*prompt, *reply], self._template.arguments(row)

        def render(messages: Conversation, open_turn: bool) -> str:
            return self._template.render(messages, arguments, add_generation_prompt=open_turn)

        text = render(messages, False)
        spans = {}
        for index in range(len(prompt), len(messages)):
            if has_loss(messages[index]):
                start, end, closed = self._find_turn(messages, index, text, render)
                if not closed and index == len(messages) - 1:
                    # A model learns to stop only from a token that says so.
                    text = text if text.rstrip().endswith(self._end_of_text) else text + self._end_of_text
                    end = len(text)
                spans[index] = start, end
        self._check(messages, arguments, text, spans)
        return text, list(spans.values())

    def _find_turn(self, messages: Conversation, index: int, text: str, render: _Render) -> tuple[int, int, bool]:
        turn, later = messages[index], messages[index + 1 :]
        if turn.get("tool_calls") and not (turn["content"] or self._template.call_style):
            raise BadRow("the chat template cannot write its tool call. Set data.chatTemplate to one that can.")
        results = list(takewhile(lambda message: message["role"] == "tool", later)) if turn.get("tool_calls") else []
        own_ending = bool(results) and self._joins_results_to_calls(messages[:index], results[0], render)
        replaced = [*messages[:index], _STAND_IN_TURN, *([] if own_ending else later)]
        before, found, after = render(replaced, False).partition(_STAND_IN)
        if not found:
            raise BadRow("the chat template leaves out its assistant's turn. Set data.chatTemplate to one that has it.")
        start = common_length(before, text)
        # What the template writes between the generation prompt and the content is the model's to produce.
        if index and text.startswith(opening := render(messages[:index], True)) and before.startswith(opening):
            start = len(opening) if opening != render(messages[:index], False) else start
        if own_ending:
            return start, self._end_of_calls(messages, index, text, start, render), True
        closing = self._end_of_turn.match(after)
        rest = after[closing.end() :] if closing else after
        return start, len(text) - common_length(rest[::-1], text[::-1]), bool(closing)

    def _joins_results_to_calls(self, earlier: Conversation, result: dict[str, Any], render: _Render) -> bool:
        """Some templates write a tool's result only after a call, so no stand-in shows where that ends."""
        try:
            return _RESULT not in render([*earlier, _STAND_IN_TURN, result | {"content": _RESULT}], False)
        except BadRow:
            return True

    def _end_of_calls(self, messages: Conversation, index: int, text: str, start: int, render: _Render) -> int:
        """After the last special token before the result that the calls have when no result follows."""
        marked = [*messages[: index + 1], messages[index + 1] | {"content": _RESULT}, *messages[index + 2 :]]
        result_at = common_length(render(marked, False), text)
        for mark in reversed(self._marks.findall(render(messages[: index + 1], False))):
            if (place := text.rfind(mark, start, result_at)) >= 0:
                return place + len(mark)
        raise BadRow("the chat template does not show where its tool call ends. Set data.chatTemplate to another.")

    def _check(self, messages: Conversation, arguments: dict[str, Any], text: str, spans: dict[int, Span]) -> None:
        """Notes what did not reach the text."""
        for index, message in enumerate(messages):
            for problem in lost_in_template(message, text[slice(*spans.get(index, (0, None)))], index in spans):
                self._notes.add(problem)
            if keys := [key for key in further_keys(message) if not self._template.reads(key)]:
                self._notes.add("the chat template does not read these keys of a message: {names}.", *keys)
            if keys := [key for call in message.get("tool_calls", ()) for key in unread_keys(call)]:
                self._notes.add("these keys of a call are not read: {names}. Its arguments go in `arguments`.", *keys)
            if any(as_flag(message[key]) is None for key in message.keys() & LOSS_FLAGS):
                self._notes.add("a turn's weight is neither 0 nor 1, and counts as 1.")
        names = (str(function_of(tool).get("name", "")) for tool in arguments.get("tools") or ())
        if arguments.get("tools") and not (self._template.reads("tools") and all(name in text for name in names)):
            self._notes.add("the chat template leaves out `tools`. Set data.chatTemplate to one that shows them.")
