"""Plays a group's episodes, each at its own pace, and has them scored while their environments are still open."""

import asyncio
import functools
import itertools
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rljob_api.errors import UserError
from rljob_api.spec.agent import AGENT_REWARD, AgentSpec
from rljob_worker.core.records import Episode, Row, Sample, derive_seed
from rljob_worker.data.conversations import as_turns
from rljob_worker.data.environments import environment_of
from rljob_worker.data.problems import BadRow
from rljob_worker.generation.base import Completion, Request
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.agents.breakage import Breakage
from rljob_worker.rollouts.agents.clock import Clock
from rljob_worker.rollouts.agents.dialogue import Dialogue
from rljob_worker.rollouts.agents.endpoint import Endpoint
from rljob_worker.rollouts.agents.interpreter import Interpreter
from rljob_worker.rollouts.agents.play import Play
from rljob_worker.rollouts.agents.reader import Reader
from rljob_worker.rollouts.agents.tool_use import ToolUse
from rljob_worker.rollouts.agents.writer import Writer
from rljob_worker.rollouts.episode import Generate, Rules, Task
from rljob_worker.tools.base import Broken
from rljob_worker.tools.episode import EpisodeFacts
from rljob_worker.tools.hosts import Hosts, Lost


class Agent:
    def __init__(self, spec: AgentSpec, rules: Rules, rewards: RuleRewards, warn: Callable[[str], None]) -> None:
        self._spec, self._rules, self._rewards, warn = spec, rules, rewards, functools.cache(warn)
        self._writer = Writer(rules.tokenizer, rules.end_tokens, warn)
        self._reader = Reader(rules.tokenizer, self._writer)
        self._interpreter = next((Interpreter(tool) for tool in spec.tools if tool.type == "sandbox"), None)
        self._hosts, self._endpoint, self._breakage = Hosts(spec), Endpoint(warn), Breakage(warn)
        self._warn, self._numbers = warn, itertools.count()
        self._tool_uses: list[ToolUse] = []  # for each environment
        self._under_way, self._queue, self._ended = 0, asyncio.Lock(), asyncio.Event()

    async def start(self) -> None:
        await self._hosts.load()
        await self._endpoint.start()
        host = await self._hosts.open()
        try:
            described = await host.ask("describe", seconds=self._spec.timeout_seconds + 120)
        except Lost as lost:
            raise UserError(f"spec.agent: its tools cannot be set up: {lost}.", "InvalidAgent") from None
        finally:
            await host.close()
        for index, offers in enumerate(described):
            offers += [self._interpreter.offer] if self._interpreter else []
            names = [offer.name for offer in offers]
            for name in {name for name in names if names.count(name) > 1}:
                raise UserError(f"spec.agent: two tools are called `{name}`. Rename one.", "InvalidAgent")
            if not offers and self._spec.environments and not self._spec.calls_the_model(index):
                self._warn(f"spec.agent.environments[{index}] has no tools, so its episodes have one turn.")
            self._reader.check([offer.schema for offer in offers])
            self._tool_uses.append(ToolUse({offer.name: offer for offer in offers}, self._interpreter))

    async def run(self, task: Task, generate: Generate) -> tuple[Sample, ...]:
        async with self._queue:  # so that groups start in their order
            while self._under_way and self._under_way + task.samples > self._spec.concurrency:
                self._ended.clear()
                await self._ended.wait()
            self._under_way += task.samples
        number, plays = next(self._numbers), [self._new_play(task, index, generate) for index in range(task.samples)]
        try:
            samples = await asyncio.gather(*(self._sample(play, task.row) for play in plays))
            self._breakage.account(number, task.row, [sample.broken for sample in samples])
            # Running out of turns must not spare an episode a bad reward.
            worst: dict[str, float | None] = {
                AGENT_REWARD: min(0.0, *(sample.rewards.get(AGENT_REWARD) or 0.0 for sample in samples))
            }
            samples = [replace(s, rewards=worst) if p.gave_up else s for s, p in zip(samples, plays, strict=True)]
            whole = [sample for sample in samples if not sample.broken]
            scores = iter(await self._rewards.score(task.row, whole) if whole else ())
            return tuple(s if s.broken else replace(s, rewards=s.rewards | next(scores)) for s in samples)
        finally:
            await asyncio.gather(*(play.close() for play in plays))
            self._under_way -= task.samples
            self._ended.set()

    async def close(self) -> None:
        await self._endpoint.close()
        if self._interpreter:
            self._interpreter.close()
        self._hosts.close()

    def _new_play(self, task: Task, index: int, generate: Generate) -> Play:
        spec, rules, row = self._spec, self._rules, task.row
        seed, clock = derive_seed(rules.seed, task.epoch, row.id, index), Clock(spec.timeout_seconds)

        async def generate_one(request: Request) -> Completion:
            with clock.stopped():
                return (await generate([request]))[0]

        most = min(filter(None, (spec.max_tokens, rules.context_tokens, 1 << 31)))
        writer = self._writer.for_row(row)
        dialogue = Dialogue(writer, self._reader, generate_one, task.sampling, seed, spec.max_turns, most)
        dialogue.wants_experts = task.wants_experts
        facts = EpisodeFacts(uuid.uuid4().hex, self._as_given(row), index, seed)
        return Play(facts, environment_of(row, spec), dialogue, clock, self._hosts)

    async def _sample(self, play: Play, row: Row) -> Sample:
        start, problem, dialogue = time.monotonic(), None, play.dialogue
        try:
            async with play.clock.deadline:
                if self._spec.calls_the_model(play.environment):
                    await self._endpoint.play(play)
                else:
                    prompt = as_turns(row.prompt, "user") if row.prompt else []
                    await self._tool_uses[play.environment or 0].play(play, prompt)
        except (Broken, BadRow) as error:
            problem = str(error)
        except TimeoutError:
            if not play.clock.deadline.expired():
                raise
            problem = f"it took over {self._spec.timeout_seconds:g} s (agent.timeoutSeconds)"
        finally:
            play.clock.end()
        if not dialogue.turns:
            full = "its prompt, with the tools, leaves no room in agent.maxTokens or the model's context"
            problem = problem or (full if play.ending == "maxTokens" else "it never called the model")
        address = play.host.address if play.host and play.environment is not None else None
        if problem or not address:
            await play.close()
        ending, seconds = "broken" if problem else play.ending, time.monotonic() - start
        episode = Episode(dialogue.prompt, dialogue.transcript, tuple(play.calls), ending, seconds, problem, address)
        text = "\n\n".join(self._rules.tokenizer.decode(t.sampled, skip_special_tokens=True) for t in dialogue.turns)
        rewards: dict[str, float | None] = {AGENT_REWARD: play.reward} if self._spec.gives_rewards else {}
        traces = tuple(sequence.trace() for sequence in dialogue.sequences)
        return Sample(traces, ending == "maxTokens", text, {} if problem else rewards, episode)

    def _as_given(self, row: Row) -> dict[str, Any]:
        """As TRL gives it: among several environments, their column is not passed on."""
        understood = {"answer": row.answer} if row.answer is not None and "answer" not in row.columns else {}
        given = row.columns | understood | ({"prompt": row.prompt} if row.prompt else {})
        several = len(self._spec.environments) > 1
        return {name: value for name, value in given.items() if not (several and name == "environment")}
