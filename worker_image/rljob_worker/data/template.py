"""A chat template: where its text comes from, what it reads, and how it wants a row's tools and calls."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from rljob_api.errors import suggest
from rljob_api.spec.data import DataSpec
from rljob_worker.core.records import Conversation, Row
from rljob_worker.data.conversations import ALL_PARTS, with_parallel_calls
from rljob_worker.data.problems import BadRow, DataError
from rljob_worker.data.tools import AS_TEXT, Item, calls_of, function_of, tools_of, with_text_arguments, wrapped
from rljob_worker.data.values import IMAGE_PLACE, by_lower_case, structured

# For conversations on a model that has no template.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '' if loop.first else '\n\n' }}{{ message.role | capitalize }}:"
    "{{ ' ' + message.content }}{{ eos_token or '' if message.role == 'assistant' else '' }}{% endfor %}"
    "{{ '\n\nAssistant:' if add_generation_prompt else '' }}"
)
_READ_BY_TRANSFORMERS = ("chat_template", "continue_final_message")
_PROBE_TOOL: Item = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_PROBE_CALL: Item = {"id": "call00001", "name": "probed", "arguments": {"key": "text"}}

Note = Callable[[str], None]


def job_template(data: DataSpec) -> str | None:
    """The text of data.chatTemplate, which may name a file."""
    if not data.chat_template_file:
        return data.chat_template
    try:
        return Path(data.chat_template_file).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise DataError(
            f"spec.data.chatTemplate: `{data.chat_template_file[:80]}` has no Jinja tags, and cannot be read as a file "
            f"({getattr(error, 'strerror', None) or error}). Give the template's text, or the path of its file."
        ) from None


def _parts(content: str) -> list[dict[str, str]]:
    parts = []
    for index, piece in enumerate(content.split(IMAGE_PLACE)):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": piece}] * bool(piece)
    return parts or [{"type": "text", "text": ""}]


class Template:
    """`note` hears of whatever in a row cannot be given to it. With `in_parts`, each content is a list of parts."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any], note: Note, in_parts: bool = False) -> None:
        self._tokenizer, self._note, self._in_parts = tokenizer, note, in_parts
        self._arguments = arguments | ({} if tokenizer.chat_template else {"chat_template": PLAIN_TEMPLATE})
        self._check_names(arguments, "data.chatTemplateArgs")

    def reads(self, name: str) -> bool:
        return name in self._words

    def arguments(self, row: Row) -> dict[str, Any]:
        columns = by_lower_case(row.columns)
        own = structured(columns.get("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            self._note("`chat_template_kwargs` is no object, so it is ignored. Write it as JSON.")
            own = {}
        own = {name: value for name, value in own.items() if value is not None or not row.padded}
        self._check_names(own, "`chat_template_kwargs`")
        if (tools := tools_of(columns, row.padded)) is None:
            self._note("`tools` is no list of JSON schemas, so the model does not see it. Write it as one.")
        return self._arguments | own | ({"tools": self._wrapped(tools)} if tools else {})

    def messages(self, messages: Conversation, row: Row) -> Conversation:
        if any(AS_TEXT in message for message in messages) and self.call_style:
            messages = with_parallel_calls(messages)
        return [self._message(message, row) for message in messages]

    def render(self, messages: Conversation, arguments: dict[str, Any], **mode: bool) -> str:
        if self._in_parts:
            messages = [message | {"content": _parts(message["content"])} for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, **arguments | mode | {"tokenize": False}))
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"spec.data.chatTemplate: line {error.lineno} of the template: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from None

    def _message(self, message: dict[str, Any], row: Row) -> dict[str, Any]:
        withheld = ("tool_calls", "function_call", AS_TEXT, ALL_PARTS)
        given = {key: value for key, value in message.items() if key not in withheld}
        if given["role"] == "function" and self.call_style:  # OpenAI's earlier name
            given["role"] = "tool"
        calls = calls_of(message, row.padded)
        if calls is None:
            raise BadRow('its `tool_calls` are no calls. Write each as {"name": ..., "arguments": {...}}.')
        if not calls:
            if AS_TEXT in message:
                self._note('a `function_call` is not {"name": ..., "arguments": ...} in JSON, so it stays plain text.')
            return given
        if AS_TEXT in message and not self.call_style:
            self._note("the chat template cannot write calls, so they stay plain text. data.chatTemplate sets another.")
            return given | {"content": message[AS_TEXT]}
        if any(isinstance(function_of(call)["arguments"], str) for call in calls):
            self._note("a call's `arguments` are not a JSON object, so they stay text. Mend them.")
        calls = list(map(with_text_arguments, calls)) if self.call_style == "text" else calls
        return given | {"tool_calls": self._wrapped(calls)}

    def _wrapped(self, items: list[Item]) -> list[Item]:
        """A template that never mentions the wrapper may have been written for bare functions."""
        return list(map(wrapped, items)) if self.reads("function") else items

    @cached_property
    def call_style(self) -> str | None:
        """Whether it takes a call's arguments as an "object" or as "text". None if it does not write calls."""
        arguments = self._arguments | {"tools": self._wrapped([_PROBE_TOOL])}
        for style, call in (("object", _PROBE_CALL), ("text", with_text_arguments(_PROBE_CALL))):
            turn: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": self._wrapped([call])}
            with suppress(BadRow):
                text = self.render([{"role": "user", "content": "Q"}, turn], arguments)
                if _PROBE_CALL["name"] in text and str(_PROBE_CALL["arguments"]) not in text:
                    return style
        return None

    @cached_property
    def _words(self) -> set[str]:
        """Every word in its code. Lexing needs none of the extensions that transformers adds."""
        source = self._arguments.get("chat_template") or self._tokenizer.chat_template
        try:
            tokens = [
                token
                for text in (source.values() if isinstance(source, dict) else [source])
                for token in jinja2.Environment().lex(text)
            ]
        except jinja2.TemplateSyntaxError as error:
            raise DataError(f"spec.data.chatTemplate: line {error.lineno} of the template: {error.message}") from None
        return {text.strip("'\"") for _, kind, text in tokens if kind in ("name", "string")}

    def _check_names(self, names: Iterable[str], where: str) -> None:
        for name in names:
            if not self.reads(name) and name not in _READ_BY_TRANSFORMERS:
                hint = suggest(name, filter(re.compile(r"\w+").fullmatch, sorted(self._words)))
                fix = hint if hint.startswith("Did") else "Remove it, or set data.chatTemplate to one that does."
                self._note(f"{where} sets `{name[:60]}`, which the chat template does not read. {fix}")
