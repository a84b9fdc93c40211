"""One episode's turns, each the ids that the model was given and those that it sampled."""

from array import array
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np

from rljob_worker.core.records import Conversation, Trace, derive_seed, in_rows, narrowed
from rljob_worker.generation.base import Completion, Request, Sampling
from rljob_worker.rollouts.agents.call_formats import Tools
from rljob_worker.rollouts.agents.reader import Message, Reader
from rljob_worker.rollouts.agents.writer import Writer
from rljob_worker.rollouts.episode import check_experts

_LONGEST_TOKEN = 128  # in characters; text that is longer still than the room is not even tokenized


class AtLimit(Exception):
    """The model gets no further turn."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"the episode has reached agent.{limit}")
        self.limit = limit


@dataclass(eq=False)
class _Sequence:
    ids: array = field(default_factory=lambda: array("i"))
    loss_mask: bytearray = field(default_factory=bytearray)
    sampled: Completion = field(default_factory=Completion)

    def extend(self, context: array, completion: Completion) -> None:
        given = context[len(self.ids) :]
        self.ids += given + completion.token_ids
        self.loss_mask += b"\0" * len(given) + b"\1" * len(completion.token_ids)
        self.sampled.logprobs += completion.logprobs
        self.sampled.versions += completion.versions
        self.sampled.experts += completion.experts

    def branch(self, positions: int) -> "_Sequence":
        """A new one that knows the experts of so many of this one's first tokens."""
        each = len(self.sampled.experts) // (len(self.ids) - 1)
        return _Sequence(sampled=Completion(experts=self.sampled.experts[: positions * each]))

    def trace(self) -> Trace:
        mask, sampled = np.frombuffer(self.loss_mask, np.bool_), self.sampled
        experts = in_rows(np.array(sampled.experts), len(self.ids))
        return Trace(np.array(self.ids), mask.copy(), np.array(sampled.logprobs), narrowed(sampled.versions), experts)


@dataclass(frozen=True)
class Turn:
    messages: Conversation  # the last is the model's
    tools: Tools
    sequence: _Sequence
    length: int  # of its sequence, up to its own end
    sampled: list[int]
    cut_off: bool

    @property
    def reply(self) -> Message:
        return self.messages[-1]


@dataclass
class Dialogue:
    writer: Writer
    reader: Reader
    generate: Callable[[Request], Awaitable[Completion]]
    sampling: Sampling
    seed: int
    max_turns: int
    max_tokens: int
    authored: Conversation | None = None  # left out, what the first call opens with
    wants_experts: bool = False

    turns: list[Turn] = field(default_factory=list)
    prompt: Conversation = field(default_factory=list)
    transcript: Conversation = field(default_factory=list)  # all that came after the prompt, in order
    sequences: list[_Sequence] = field(default_factory=list)
    _asked: int = 0

    async def answer(self, messages: Conversation, tools: Tools) -> Turn:
        """Messages that go on from an earlier turn are added to its ids. Any others begin a new sequence."""
        if self._asked >= self.max_turns:
            raise AtLimit("maxTurns")
        if self.authored is None:
            self.authored = list(
                takewhile(lambda message: message["role"] in ("system", "developer", "user"), messages)
            )
        parent, context = self._context(messages, tools)
        if (room := self.max_tokens - len(context)) < 1:
            raise AtLimit("maxTokens")
        self._asked += 1
        sampling = replace(self.sampling, max_new_tokens=min(self.sampling.max_new_tokens, room))
        known = parent.length - 1 if parent else 0
        request = Request(context, derive_seed(self.seed, self._asked), sampling, keep=True)
        request = replace(request, experts_from=known if self.wants_experts else None)
        completion = await self.generate(request)
        check_experts(request, completion)

        if parent is None or len(parent.sequence.ids) > parent.length:  # another call has gone on from there
            self.sequences.append(sequence := parent.sequence.branch(known) if parent else _Sequence())
        else:
            sequence = parent.sequence
        sequence.extend(context, completion)
        sampled, cut_off = completion.token_ids.tolist(), completion.finish == "length"
        reply = self.reader.message(context, sampled, tools, whole=not cut_off)
        self._note(messages, reply, parent, self.sequences.index(sequence))
        self.turns.append(turn := Turn([*messages, reply], tools, sequence, len(sequence.ids), sampled, cut_off))
        return turn

    def _context(self, messages: Conversation, tools: Tools) -> tuple[Turn | None, array]:
        if sum(len(message["content"]) for message in messages) > _LONGEST_TOKEN * self.max_tokens:
            raise AtLimit("maxTokens")
        earlier = reversed(sorted(self.turns, key=lambda turn: len(turn.messages)))  # noqa: C413 (the latest of equals)
        parent = next((turn for turn in earlier if turn.tools == tools and _goes_on(turn.messages, messages)), None)
        if parent and messages[-1]["role"] != "assistant":
            said = len(parent.messages)
            glue = self.writer.glue(messages[said - 1], parent.sampled[-1], messages[said:], tools)
            if glue is not None:
                return parent, parent.sequence.ids[: parent.length] + glue
        return None, self.writer.opening(messages, tools, self.authored or [])

    def _note(self, messages: Conversation, reply: Message, parent: Turn | None, sequence: int) -> None:
        if not self.turns:
            self.prompt = list(messages)
        before = (parent or self.turns[-1]).messages if self.turns else messages
        known = sum(takewhile(bool, map(_same, before, messages)))
        place = {"sequence": sequence} if sequence else {}
        self.transcript += [message | place for message in (*messages[known:], reply | {"trained": True})]


def _goes_on(earlier: Conversation, messages: Conversation) -> bool:
    return len(earlier) < len(messages) and all(map(_same, earlier, messages))


def _same(one: Message, other: Message) -> bool:
    """Clients hand the model's turns back without their reasoning, and with their calls written anew."""
    return one is other or _gist(one) == _gist(other)


def _gist(message: Message) -> Any:
    if message["role"] != "assistant":
        return message
    return message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]
