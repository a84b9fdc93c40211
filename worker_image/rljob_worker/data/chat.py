"""Renders conversations with a chat template, and finds the assistant's turns in the text."""

import re
from collections.abc import Callable
from typing import Any

import jinja2

from rljob_worker.data.problems import BadRow, DataError
from rljob_worker.data.values import by_lower_case, common_length
from rljob_worker.records import Conversation

# For conversations on a model that has no template.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '' if loop.first else '\n\n' }}{{ message.role | capitalize }}:"
    "{{ ' ' + message.content }}{{ eos_token or '' if message.role == 'assistant' else '' }}{% endfor %}"
    "{{ '\n\nAssistant:' if add_generation_prompt else '' }}"
)
_STAND_IN = "\ue000turn\ue001"

Span = tuple[int, int]
_Render = Callable[[Conversation, bool], str]


class Chat:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._arguments = arguments | ({} if tokenizer.chat_template else {"chat_template": PLAIN_TEMPLATE})
        self._end_of_text = tokenizer.eos_token or ""
        marks = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        longest_first = sorted((mark for mark in marks if mark.strip()), key=len, reverse=True)
        self._marks = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._end_of_turn = re.compile(rf"\s*(?:{self._marks.pattern})")

    def is_rendered(self, text: str) -> bool:
        """Whether a prompt went through the template already, as some datasets' prompts have."""
        first = self._marks.match(text)
        return first is not None and (first[0] == self._tokenizer.bos_token or len(self._marks.findall(text)) > 1)

    def prompt(self, messages: Conversation, columns: dict[str, Any]) -> str:
        """A prompt that ends with an assistant's turn is continued within that turn."""
        if messages[-1]["role"] == "assistant":
            return self._render(messages, columns, continue_final_message=True)
        return self._render(messages, columns, add_generation_prompt=True)

    def exchange(self, prompt: Conversation, reply: Conversation, columns: dict[str, Any]) -> tuple[str, list[Span]]:
        """The whole text, and where the reply's assistant's turns are, each with its end token.

        A turn is found by rendering the conversation with a stand-in for it. That needs no generation markers, and
        holds for templates that write a turn differently once others follow it.
        """

        def render(messages: Conversation, open_turn: bool) -> str:
            return self._render(messages, columns, add_generation_prompt=open_turn)

        messages = [*prompt, *reply]
        text = render(messages, False)
        spans = []
        for index in range(len(prompt), len(messages)):
            if messages[index]["role"] == "assistant":
                start, end, closed = self._find_turn(messages, index, text, render)
                if not closed and index == len(messages) - 1:
                    # A model learns to stop only from a token that says so.
                    text = text if text.rstrip().endswith(self._end_of_text) else text + self._end_of_text
                    end = len(text)
                spans.append((start, end))
        return text, spans

    def _find_turn(self, messages: Conversation, index: int, text: str, render: _Render) -> tuple[int, int, bool]:
        replaced = [*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]]
        before, found, after = render(replaced, False).partition(_STAND_IN)
        if not found:
            raise BadRow("the chat template leaves out its assistant's turn. Set data.chatTemplate to one that has it.")
        start = common_length(before, text)
        # What the template writes between the generation prompt and the content is the model's to produce.
        if index and text.startswith(opening := render(messages[:index], True)) and before.startswith(opening):
            start = len(opening) if opening != render(messages[:index], False) else start
        closing = self._end_of_turn.match(after)
        rest = after[closing.end() :] if closing else after
        return start, len(text) - common_length(rest[::-1], text[::-1]), bool(closing)

    def _render(self, messages: Conversation, columns: dict[str, Any], **mode: bool) -> str:
        own = by_lower_case(columns)
        arguments = self._arguments | (more if isinstance(more := own.get("chat_template_kwargs"), dict) else {})
        if isinstance(own.get("tools"), list):
            arguments["tools"] = own["tools"]
        try:
            return str(self._tokenizer.apply_chat_template(messages, **arguments | mode | {"tokenize": False}))
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"spec.data.chatTemplate: line {error.lineno} of the template: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from None
