"""Makes a message of what the model sampled. The ids themselves are trained on, never this."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from rljob_api.errors import UserError
from rljob_worker.data.problems import BadRow
from rljob_worker.data.values import common_length
from rljob_worker.rollouts.agents.call_formats import FORMATS, UNNAMED, Format, Tools, call
from rljob_worker.rollouts.agents.writer import Writer

Message = dict[str, Any]

_PROBE = call("probed", {"key": "text"})
_PROBE_TOOL = {
    "name": "probed",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
}
_OPENING_TOKENS = 64  # of the context, for what the template has written of the turn already


class Reader:
    def __init__(self, tokenizer: Any, writer: Writer) -> None:
        self._tokenizer, self._writer = tokenizer, writer
        self._has_parser = bool(getattr(tokenizer, "response_template", None))

    def check(self, tools: Tools) -> None:
        """Raises if the model could not see these tools, or not be understood when it calls one."""
        if tools and not self._writer.shows(tools):
            raise UserError(
                "spec.agent: the model's chat template does not show tools. Set data.chatTemplate to one that does, "
                "and teach the model its format with an sft job, as examples/agent.yaml does.",
                "InvalidAgent",
            )
        if tools and not (self._has_parser or self._format):
            raise UserError(
                "spec.agent: the chat template writes calls in a format that cannot be read. Add a response_template "
                "to the model's tokenizer_config.json, or set data.chatTemplate to one in the Hermes, Qwen or Llama 3 "
                "format.",
                "InvalidAgent",
            )

    def message(self, context: Sequence[int], sampled: list[int], tools: Tools, whole: bool) -> Message:
        """A turn that is not `whole` was cut off, and has no calls."""
        opening = list(context[-_OPENING_TOKENS:])
        if self._has_parser and whole:
            try:
                parsed = self._tokenizer.parse_response(sampled, prefix=opening, tools=tools or None)
                calls = [_checked(each) for each in parsed.pop("tool_calls", None) or ()]
            except (ValueError, TypeError, KeyError, AttributeError):
                parsed, calls = {}, [call(UNNAMED, self._text(sampled))]
            if tools or not calls:
                return _message(parsed | {"content": parsed.get("content") or ""}, calls)
        reasoning, text = self._reasoning_apart(opening, self._text(sampled))
        content, calls = self._format(text, tools) if tools and whole and self._format else (text, [])
        return _message(reasoning | {"content": content.strip() if calls else content}, calls)

    def _text(self, sampled: list[int]) -> str:
        ends = self._writer.end_tokens
        return str(self._tokenizer.decode(sampled[:-1] if sampled[-1] in ends else sampled))

    def _reasoning_apart(self, opening: list[int], text: str) -> tuple[Message, str]:
        """A call that the model only thinks of is none."""
        if not (text.lstrip().startswith("<think>") or self._tokenizer.decode(opening).rstrip().endswith("<think>")):
            return {}, text
        reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
        return {"reasoning_content": reasoning.strip()}, rest.lstrip()

    @cached_property
    def _format(self) -> Format | None:
        """The one that reads back a call as the template writes it."""
        tools, question = [{"type": "function", "function": _PROBE_TOOL}], [{"role": "user", "content": "Q"}]
        turn = {"role": "assistant", "content": "", "tool_calls": [_PROBE | {"id": "call00001"}]}
        with suppress(BadRow):
            before, text = self._writer.render(question, tools), self._writer.render([*question, turn], tools, False)
            text = text[common_length(before, text) :]
            for end in self._tokenizer.convert_ids_to_tokens(list(self._writer.end_tokens)):
                text = text.partition(end)[0] if end else text
            return next((each for each in FORMATS if each(text, tools)[1] == [_PROBE]), None)
        return None


def _checked(parsed: Any) -> dict[str, Any]:
    function = parsed.get("function", parsed)
    arguments = function.get("arguments", {})
    own_id = {"id": parsed["id"]} if "id" in parsed else {}
    return call(str(function["name"]), arguments if isinstance(arguments, dict) else str(arguments)) | own_id


def _message(fields: Message, calls: list[dict[str, Any]]) -> Message:
    return {"role": "assistant", **fields, **({"tool_calls": calls} if calls else {})}
