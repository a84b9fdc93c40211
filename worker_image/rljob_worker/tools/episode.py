"""What a tool can learn about its episode, and do to it."""

from dataclasses import dataclass
from typing import Any


class EndEpisode(Exception):
    """Raise it in a tool to end the episode. Its argument is the call's result, which only rewards see."""


@dataclass(frozen=True)
class EpisodeFacts:
    id: str  # no other episode has it, in any job or attempt
    row: dict[str, Any]
    sample: int  # its place in its group
    seed: int  # the same when a resumed job plays it again


_current: list[EpisodeFacts] = []


def begin_episode(facts: EpisodeFacts) -> None:
    _current[:] = [facts]


def current_episode() -> EpisodeFacts:
    if not _current:
        raise RuntimeError("there is no episode yet. Call current_episode() in a tool, a `reset` or a program.")
    return _current[0]
