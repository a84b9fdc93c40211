"""The episode of tools and environments: the model's calls are run until it makes none."""

import time
from dataclasses import dataclass
from typing import Any

from rljob_worker.core.records import Conversation, ToolCall
from rljob_worker.rollouts.agents.call_formats import UNNAMED
from rljob_worker.rollouts.agents.dialogue import AtLimit
from rljob_worker.rollouts.agents.interpreter import Interpreter
from rljob_worker.rollouts.agents.play import Play
from rljob_worker.tools.base import Broken
from rljob_worker.tools.hosts import Lost
from rljob_worker.tools.messages import Offer, Result

# A call that is late interrupts itself. Only one that cannot, as in C code, is killed.
_GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class ToolUse:
    offers: dict[str, Offer]
    interpreter: Interpreter | None

    async def play(self, play: Play, prompt: Conversation) -> None:
        dialogue, tools = play.dialogue, [offer.schema for offer in self.offers.values()]
        observation = await play.ask("begin", play.facts, play.environment) if play.environment is not None else ""
        dialogue.authored = prompt = prompt or [{"role": "user", "content": ""}]
        messages = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + observation}]
        try:
            while calls := (turn := await dialogue.answer(messages, tools)).reply.get("tool_calls"):
                if len(dialogue.turns) == dialogue.max_turns:
                    raise AtLimit("maxTurns")
                results, ended = await self._results(play, calls)
                if ended:
                    dialogue.transcript += results
                    play.ending = "tool"
                    break
                messages = turn.messages + results
            else:
                play.ending = "maxTokens" if turn.cut_off else "answer"
        except AtLimit as reached:
            play.ending = reached.limit
        if play.environment is not None:
            play.reward = await play.ask("reward")

    async def _results(self, play: Play, calls: list[dict[str, Any]]) -> tuple[Conversation, bool]:
        """In order, since each may change the environment. Also gives whether one ended the episode."""
        messages: Conversation = []
        for call in calls:
            name, start = call["function"]["name"], time.monotonic()
            result = await self._result(play, name, call["function"]["arguments"])
            play.calls.append(
                ToolCall(name if name in self.offers else UNNAMED, result.failed, time.monotonic() - start)
            )
            content = result.content.encode(errors="replace").decode()  # a tokenizer takes no lone surrogate
            reference = {"tool_call_id": call["id"]} if "id" in call else {}
            messages.append({"role": "tool", "name": name, "content": content, **reference})
            if result.ends_episode:
                return messages, True
        return messages, False

    async def _result(self, play: Play, name: str, arguments: dict[str, Any] | str) -> Result:
        if isinstance(arguments, str):
            return Result.of_error("The call cannot be read. It needs a tool's name, and an object of arguments.")
        if not (offer := self.offers.get(name)):
            return Result.of_error(f"Tool {name} not found.")
        if self.interpreter and offer is self.interpreter.offer:
            with play.clock.stopped():
                return await self.interpreter.call(arguments)
        try:
            if not play.host:
                await play.ask("begin", play.facts, None)
            # Setting a tool up and calling it have a deadline each.
            result: Result = await play.ask("call", offer, arguments, seconds=2 * offer.timeout + _GRACE_SECONDS)
        except Lost as lost:
            await play.close()
            if play.environment is not None:
                raise Broken(f"the environment was lost in a call of `{name}`: {lost}") from None
            return Result.of_error(str(lost))
        return result
