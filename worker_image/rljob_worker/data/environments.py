"""Which of an agent's environments a row is played in."""

from rljob_api.errors import suggest
from rljob_api.spec.agent import AgentSpec
from rljob_worker.core.records import Row
from rljob_worker.data.conversations import as_turns
from rljob_worker.data.problems import BadRow


def environment_of(row: Row, agent: AgentSpec) -> int | None:
    """Its place in agent.environments."""
    names = [environment.name or "" for environment in agent.environments]
    if len(names) < 2:
        return 0 if names else None
    if (name := row.columns.get("environment")) is None:
        raise BadRow(f"has no `environment` column. Name one of {', '.join(names)} in it.")
    if str(name) not in names:
        raise BadRow(f"agent.environments has no `{str(name)[:60]}`. {suggest(str(name), names)}")
    return names.index(str(name))


def check_environment(row: Row, agent: AgentSpec) -> None:
    place = environment_of(row, agent)
    if place is not None and agent.environments[place].type == "verifiers":
        if any(turn["content"] for turn in as_turns(row.prompt, "user")):
            raise BadRow("has a prompt, but a verifiers task brings its own. Remove it, and data.systemPrompt.")
        if not str(row.columns.get("task")).isdecimal():
            raise BadRow("has no whole number in a `task` column. Give the place of one of the environment's tasks.")
