"""An episode while it is under way."""

from dataclasses import dataclass, field
from typing import Any

from rljob_worker.core.records import ToolCall
from rljob_worker.rollouts.agents.clock import Clock
from rljob_worker.rollouts.agents.dialogue import Dialogue
from rljob_worker.tools.episode import EpisodeFacts
from rljob_worker.tools.hosts import Host, Hosts


@dataclass
class Play:
    facts: EpisodeFacts
    environment: int | None  # its place in agent.environments
    dialogue: Dialogue
    clock: Clock
    hosts: Hosts

    host: Host | None = None
    calls: list[ToolCall] = field(default_factory=list)
    ending: str = "answer"
    reward: float | None = None
    gave_up: bool = False  # its program raised after it was refused a turn

    async def ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        self.host = self.host or await self.hosts.open()
        return await self.host.ask(method, *arguments, seconds=seconds)

    async def close(self) -> None:
        host, self.host = self.host, None
        if host:
            await host.close()
