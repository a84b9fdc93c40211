"""An episode on an OpenEnv server, where each WebSocket is a session with an environment of its own."""

import json
import random
import time
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rljob_api.spec.agent import EnvironmentSpec
from rljob_worker.tools.base import Broken, Tool
from rljob_worker.tools.episode import EndEpisode
from rljob_worker.tools.mcp_results import text_of_mcp_result

Json = dict[str, Any]

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # the titles of their schemas
_MODELS_MISTAKES = ("VALIDATION_ERROR", "EXECUTION_ERROR")
_CHECK_THE_URL = "Check that it runs, and that url is the address under which it serves /schema and /ws"


@dataclass
class Progress:
    """What reward functions see of a session."""

    observations: list[Json] = field(default_factory=list)  # the first is that of `reset`
    reward: float = 0.0
    done: bool = False


class _Refused(Exception):
    def __init__(self, error: Json) -> None:
        details = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.get("errors", ())]
        super().__init__("; ".join(details) or error["message"])
        self.code = error.get("code")


class OpenEnvSession:
    def __init__(self, spec: EnvironmentSpec) -> None:
        self.shown = Progress()
        self._url, self._seconds = (spec.url or "").rstrip("/"), spec.timeout_seconds
        self._title = f"the OpenEnv server `{self._url.split('/')[2].rpartition('@')[2]}`"
        self._socket: ClientConnection | None = None
        self._closing = ExitStack()
        self._tools: list[Tool] = []
        self._step_under_way = False

    def tools(self) -> list[Tool]:
        self._tools = self._tools or self._describe()
        return self._tools

    def reset(self, row: Json) -> str:
        try:
            observation = self._open("reset", row)["observation"]
        except _Refused as refusal:
            raise Broken(f"{self._title} could not reset ({refusal})") from None
        self.shown.observations.append(observation)
        text = _text(observation)
        return f"\n\n{text}" if text and row.get("prompt") else text

    def reward(self) -> float:
        self._catch_up()
        self.close()  # the rest of its group may be waiting for a session
        return self.shown.reward

    def close(self) -> None:
        self._socket = None
        self._closing.close()

    def _describe(self) -> list[Tool]:
        try:
            with urllib.request.urlopen(f"{self._url}/schema") as response:
                action = json.load(response)["action"]
        except (OSError, ValueError, LookupError) as error:
            raise Broken(f"{self._title} gives no schema ({error}). {_CHECK_THE_URL}") from None
        if action.get("title") in _MCP_ACTIONS:
            return [
                Tool.of_schema(
                    each["name"], partial(self._call, each["name"]), each["description"], each["input_schema"]
                )
                for each in self._mcp_tools()
            ]
        action["properties"].pop("metadata", None)
        return [Tool.of_schema("step", self._act, action.pop("description", "Acts in the environment."), action)]

    def _mcp_tools(self) -> list[Json]:
        ask, in_episode = (self._ask, True) if self._socket else (self._open, False)
        try:
            tools: list[Json] = ask("step", {"type": "list_tools"})["observation"].get("tools")
        except _Refused as refusal:
            raise Broken(f"{self._title} does not list its tools ({refusal})") from None
        finally:
            if not in_episode:
                self.close()
        if not tools:
            raise Broken(f"{self._title} has neither tools nor an action class of its own. Give it one of them")
        return tools

    def _act(self, /, **action: Any) -> str:
        return self._result(_text(self._step(action)))

    def _call(self, name: str, /, **arguments: Any) -> str:
        observation = self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        result, error = observation.get("result"), observation.get("error")
        if error:
            raise RuntimeError(self._result(error["message"]))
        if isinstance(result, dict) and isinstance(result.get("content"), list):
            return self._result(text_of_mcp_result(result))
        return self._result(_text({"result": result} if "result" in observation else observation))

    def _result(self, text: str) -> str:
        if self.shown.done:
            raise EndEpisode(text)
        return text

    def _step(self, action: Json) -> Json:
        self._catch_up()
        self._result("The episode is over.")
        self._step_under_way = True
        self._send("step", action)
        return self._outcome()

    def _catch_up(self) -> None:
        """The answer to a step that timed out still counts, and must not pass for the next one's."""
        if self._step_under_way:
            with suppress(_Refused):
                self._outcome()

    def _outcome(self) -> Json:
        try:
            outcome = self._receive()
        except _Refused as refusal:
            self._step_under_way = False
            if refusal.code not in _MODELS_MISTAKES:
                raise Broken(f"{self._title} ended the session ({refusal})") from None
            raise
        self._step_under_way = False
        observation: Json = outcome["observation"]
        self.shown.observations.append(observation)
        self.shown.reward += outcome.get("reward") or 0.0
        self.shown.done = bool(outcome.get("done"))
        return observation

    def _open(self, kind: str, data: Json) -> Json:
        """A full server says so in answer to a session's first message."""
        deadline = time.monotonic() + 0.9 * self._seconds  # before the call's own, to name the cause
        address = f"ws{self._url.removeprefix('http')}/ws"
        while True:
            try:
                # Its thread answers the server's pings while the model takes its turn.
                self._socket = self._closing.enter_context(
                    connect(address, open_timeout=None, ping_interval=None, close_timeout=1, max_size=None)
                )
                return self._ask(kind, data)
            except (OSError, WebSocketException) as error:
                raise Broken(f"{self._title} opens no session ({error}). {_CHECK_THE_URL}") from None
            except _Refused as refusal:
                if refusal.code != "CAPACITY_REACHED":
                    raise
            self.close()
            if (left := deadline - time.monotonic()) < 0:
                fix = "Raise its max_concurrent_envs or the environment's timeoutSeconds, or lower agent.concurrency"
                raise Broken(f"{self._title} had no free session. {fix}")
            time.sleep(min(left, random.uniform(0.05, 0.5)))

    def _ask(self, kind: str, data: Json) -> Json:
        self._send(kind, data)
        return self._receive()

    def _send(self, kind: str, data: Json) -> None:
        assert self._socket
        with suppress(ConnectionClosed):  # the server's last words say why
            self._socket.send(json.dumps({"type": kind, "data": data}, default=str))

    def _receive(self) -> Json:
        assert self._socket
        try:
            message = json.loads(self._socket.recv())
        except ConnectionClosed as error:
            raise Broken(f"{self._title} is gone ({error})") from None
        data: Json = message["data"]
        if message["type"] == "error":
            raise _Refused(data)
        return data


def _text(observation: Json) -> str:
    """`metadata` may give the game away, but an observation with no fields of its own has nothing else."""
    fields = {name: value for name, value in observation.items() if name != "metadata"} or observation.get("metadata")
    values = list((fields or {}).values())
    if len(values) < 2 and all(isinstance(value, str) for value in values):
        return "".join(values)
    return json.dumps(fields, ensure_ascii=False)
