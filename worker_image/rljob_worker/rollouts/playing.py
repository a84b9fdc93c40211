"""Chooses how a job's episodes are played."""

import asyncio
from collections.abc import Callable

from rljob_api.spec.agent import AgentSpec
from rljob_worker.rewards.rules import RuleRewards
from rljob_worker.rollouts.agents.agent import Agent
from rljob_worker.rollouts.episode import Episodes, Rules, SingleTurns


def create_episodes(
    agent: AgentSpec | None, rules: Rules, rewards: RuleRewards, warn: Callable[[str], None]
) -> Episodes:
    return Agent(agent, rules, rewards, warn) if agent else SingleTurns(rules, rewards)


def check_agent(agent: AgentSpec | None, rules: Rules, warn: Callable[[str], None]) -> None:
    """Fails now on code that cannot be loaded, a tool that cannot be described, or a template that cannot show it."""

    async def try_it() -> None:
        episodes = create_episodes(agent, rules, RuleRewards([]), warn)
        try:
            await episodes.start()
        finally:
            await episodes.close()

    asyncio.run(try_it())
