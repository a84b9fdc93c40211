"""What every kind of tool and environment comes to. Any of their functions may return an awaitable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


class Broken(Exception):
    """A failure that is not the model's, such as a server that is gone. The episode is left out of training."""


@dataclass(frozen=True)
class Tool:
    name: str
    function: Callable[..., Any]  # takes a call's arguments as keywords
    schema: Callable[[], dict[str, Any]]  # in OpenAI's form; asked for once in a job


class Toolbox(Protocol):
    """One is made in each episode's process, when it is first needed."""

    def tools(self) -> list[Tool]: ...

    def close(self) -> Any: ...


class Environment(Toolbox, Protocol):
    shown: object  # what reward functions get in `environments`

    def reset(self, row: dict[str, Any]) -> Any:
        """Text for the end of the prompt, or None."""

    def reward(self) -> Any:
        """A number, or None."""
