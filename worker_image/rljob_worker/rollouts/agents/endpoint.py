"""The episode of an agent program: it talks to an endpoint on loopback, whose key opens that episode only."""

import asyncio
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web
from pydantic import ValidationError

from rljob_worker.core.records import ToolCall
from rljob_worker.data.problems import BadRow
from rljob_worker.rewards.notices import ErrorNotices
from rljob_worker.rollouts.agents import chat_api
from rljob_worker.rollouts.agents.call_formats import UNNAMED
from rljob_worker.rollouts.agents.dialogue import AtLimit, Turn
from rljob_worker.rollouts.agents.play import Play
from rljob_worker.tools.base import Broken
from rljob_worker.tools.hosts import Lost

_MAX_BODY_BYTES = 64 << 20
_LIMIT_CODES = {"maxTokens": "context_length_exceeded", "maxTurns": "max_turns_exceeded"}


@dataclass
class _Visit:
    play: Play
    calls: set[asyncio.Task[Turn]] = field(default_factory=set)
    failure: Exception | None = None  # of ours, which the program's own error must not hide


class Endpoint:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._notices = warn, ErrorNotices()
        self._visits: dict[str, _Visit] = {}
        application = web.Application(client_max_size=_MAX_BODY_BYTES)
        application.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
        application.add_routes([web.route("*", "/{other:.*}", _elsewhere)])
        self._runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def play(self, play: Play) -> None:
        key, (host, port) = secrets.token_urlsafe(), self._runner.addresses[0]
        visit = self._visits[key] = _Visit(play)
        try:
            play.reward = await play.ask("play", play.facts, play.environment, f"http://{host}:{port}/v1", key)
        except Broken as error:
            if play.ending not in _LIMIT_CODES or isinstance(error, Lost):
                raise
            play.gave_up = True
            if self._notices.is_news(str(error)):
                self._warn(f"After agent.{play.ending}, {error}. It gets its group's lowest reward, and at most 0.")
        finally:
            del self._visits[key]
            for call in visit.calls:
                call.cancel()
            if visit.failure:
                raise visit.failure
        if play.ending == "answer" and any(turn.cut_off for turn in play.dialogue.turns[-1:]):
            play.ending = "maxTokens"
        elif play.ending == "answer" and len(turns := play.dialogue.turns) == play.dialogue.max_turns:
            play.ending = "maxTurns" if turns[-1].reply.get("tool_calls") else "answer"

    def _visit(self, request: web.Request) -> _Visit:
        if not (visit := self._visits.get(request.headers.get("Authorization", "").removeprefix("Bearer "))):
            raise _refusal(web.HTTPUnauthorized, "This key opens no episode that is under way.", "invalid_api_key")
        return visit

    async def _models(self, request: web.Request) -> web.Response:
        self._visit(request)
        model = {"id": "actor", "object": "model", "created": 0, "owned_by": "rljob"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.Response:
        body, visit = await request.read(), self._visit(request)
        play, dialogue = visit.play, visit.play.dialogue
        try:
            asked = chat_api.ChatRequest.model_validate_json(body)
            for ignored in asked.unheeded(dialogue.sampling.stop):
                self._warn(f"spec.agent.{'program' if play.environment is None else 'environments'} sets {ignored}")
            if all(turn.tools != asked.schemas for turn in dialogue.turns[-1:]):
                dialogue.reader.check(asked.schemas)
            visit.calls.add(call := asyncio.create_task(dialogue.answer(asked.conversation(), asked.schemas)))
            turn = await call
        except ValidationError as error:
            problem = max(error.errors(), key=lambda each: len(each["loc"]))
            raise _refusal(web.HTTPBadRequest, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        except BadRow as problem:
            raise _refusal(web.HTTPBadRequest, f"messages: {problem}") from None
        except AtLimit as reached:
            play.ending = reached.limit
            raise _refusal(web.HTTPBadRequest, str(reached), _LIMIT_CODES[reached.limit]) from None
        except Exception as error:
            visit.failure = error
            raise _refusal(web.HTTPBadRequest, str(error)) from None
        offered = {tool["function"]["name"] for tool in turn.tools}
        for function in (each["function"] for each in turn.reply.get("tool_calls", ())):
            known = function["name"] in offered
            failed = not known or isinstance(function["arguments"], str)
            play.calls.append(ToolCall(function["name"] if known else UNNAMED, failed, None))
        whole = chat_api.response(asked, turn)
        if asked.stream:
            return web.Response(text=chat_api.events(asked, whole), content_type="text/event-stream")
        return web.json_response(whole)


async def _elsewhere(request: web.Request) -> web.Response:
    raise _refusal(web.HTTPNotFound, "An episode's endpoint has only chat/completions and models.")


def _refusal(kind: Callable[..., web.HTTPError], message: str, code: str | None = None) -> web.HTTPError:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return kind(text=json.dumps({"error": error}), content_type="application/json")
