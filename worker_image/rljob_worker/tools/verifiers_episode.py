"""An episode of a `verifiers` environment, which calls the model itself as an agent program does."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import verifiers.v1 as vf

from rljob_api.spec.agent import EnvironmentSpec
from rljob_worker.tools.base import Broken, Tool
from rljob_worker.tools.verifiers_setup import load

_KEY_VARIABLE = "RLJOB_EPISODE_API_KEY"  # verifiers reads a key only from the environment


def prepare(spec: EnvironmentSpec, field: str, max_turns: int) -> Callable[[], "VerifiersEpisode"]:
    """Tasks are loaded once, before the episodes' processes fork."""
    return partial(VerifiersEpisode, *load(spec, field, max_turns))


@dataclass
class VerifiersEpisode:
    environment: Any
    tasks: list[Any]
    player: str
    shown: object = None

    def tools(self) -> list[Tool]:
        """Its requests bring their own."""
        return []

    def close(self) -> None:
        """`play` leaves nothing open."""

    async def play(self, row: dict[str, Any], base_url: str, api_key: str) -> float:
        task = self._task(row)
        os.environ[_KEY_VARIABLE] = api_key
        model = vf.ModelContext("actor", vf.EvalClientConfig(base_url=base_url, api_key_var=_KEY_VARIABLE))
        async with self.environment.serving():
            self.shown = episode = await self.environment.run_episode(task, model)
        runs = episode.by_agent.get(self.player, [])
        if not (self.environment.complete(episode) and runs):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            cause = f"{errors[-1].type}: {errors[-1].message[-500:]}" if errors else f"`{self.player}` had no turn"
            raise Broken(f"the verifiers environment failed ({cause})")
        if not all(run.agent.trainable for run in runs):
            fix = "Give it a `client` and a `model` in args, and remove those of the agent to train"
            raise Broken(f"the job's model played `{self.player}`, which verifiers marks as not to be trained. {fix}")
        for name in (name for run in runs for name, reward in run.rewards.items() if reward is None):
            raise Broken(f"the verifiers reward `{name}` gave no number. It may have timed out")
        return statistics.fmean(run.reward for run in runs)

    def _task(self, row: dict[str, Any]) -> Any:
        if row.get("prompt"):
            fix = "Remove the row's prompt and data.systemPrompt; args.taskset.system_prompt can name a file"
            raise Broken(f"a verifiers task brings its own prompt. {fix}")
        number = str(row.get("task"))  # a CSV file's cells are text
        if not number.isdecimal() or int(number) >= len(self.tasks):
            found = f"is {row['task']!r:.60}" if "task" in row else "is missing"
            raise Broken(
                f"the row's `task` column {found}. It must be a task's number, from 0 to {len(self.tasks) - 1}"
            )
        return self.tasks[int(number)]
