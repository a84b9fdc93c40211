"""OpenAI's chat completions: a request as our messages, and a turn as its response."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rljob_worker.core.records import Conversation
from rljob_worker.rollouts.agents.call_formats import Tools, as_value, call
from rljob_worker.rollouts.agents.dialogue import Turn

Json = dict[str, Any]


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | Json = "{}"


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] | None = None


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


class _Tool(BaseModel):
    type: Literal["function"] = "function"
    function: _Schema


class ChatRequest(BaseModel):
    model: str = "actor"
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: str | Json | None = None
    n: Literal[1] | None = None
    stream: bool | None = False
    stream_options: Json | None = None
    stop: str | list[str] | None = None
    response_format: Json | None = None

    @property
    def schemas(self) -> Tools:
        return [tool.model_dump() for tool in self.tools or ()]

    def conversation(self) -> Conversation:
        names = {each.id: each.function.name for message in self.messages for each in message.tool_calls or ()}
        return [_as_ours(message, names) for message in self.messages]

    def unheeded(self, stop: tuple[str, ...]) -> Iterator[str]:
        """What a program may rely on, and does not get."""
        if {*([self.stop] if isinstance(self.stop, str) else self.stop or ())} - {*stop}:
            yield "`stop`, which is ignored. Put the strings in spec.sampling.stop."
        if self.tool_choice not in (None, "auto"):
            yield "`tool_choice`, which is ignored: only what the model chooses freely can be trained on."
        if (self.response_format or {}).get("type", "text") != "text":
            yield "`response_format`, which is ignored. Ask for the format in the prompt, and reward it."


def _as_ours(message: _Message, names: dict[str | None, str]) -> Json:
    content = "".join(part.text for part in message.content) if isinstance(message.content, list) else message.content
    ours: Json = message.model_dump(exclude={"tool_calls"}, exclude_none=True) | {"content": content or ""}
    if message.role == "tool" and message.tool_call_id in names:
        ours.setdefault("name", names[message.tool_call_id])
    for each in message.tool_calls or ():
        written = each.function.arguments
        arguments = as_value(written) if isinstance(written, str) else written
        known = call(each.function.name, arguments if isinstance(arguments, dict) else written)
        ours.setdefault("tool_calls", []).append(known | ({"id": each.id} if each.id else {}))
    return ours


def response(request: ChatRequest, turn: Turn) -> Json:
    reply, sampled = turn.reply, len(turn.sampled)
    calls = [_as_theirs(each["function"]) for each in reply.get("tool_calls", ())]
    message = reply | ({"tool_calls": calls, "content": reply["content"] or None} if calls else {})
    reason = "length" if turn.cut_off else "tool_calls" if calls else "stop"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": turn.length - sampled, "completion_tokens": sampled, "total_tokens": turn.length},
    }


def events(request: ChatRequest, whole: Json) -> str:
    """A response as a stream. Its calls are known only at its end, so it comes in one piece."""
    (choice,), head = whole["choices"], {key: whole[key] for key in ("id", "created", "model")}
    calls = [each | {"index": index} for index, each in enumerate(choice["message"].get("tool_calls", ()))]
    delta = choice["message"] | ({"tool_calls": calls} if calls else {})
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        *([{"choices": [], "usage": whole["usage"]}] if (request.stream_options or {}).get("include_usage") else []),
    ]
    lines = [json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    return "".join(f"data: {line}\n\n" for line in (*lines, "[DONE]"))


def _as_theirs(function: Json) -> Json:
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call(function["name"], text) | {"id": uuid.uuid4().hex[:9]}  # Mistral's templates take no other length
