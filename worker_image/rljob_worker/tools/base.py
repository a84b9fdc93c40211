"""What every kind of tool and environment comes to. Any of their functions may return an awaitable."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


class Broken(Exception):
    """A failure that is not the model's, such as a server that is gone. The episode is left out of training."""


@dataclass(frozen=True)
class Tool:
    name: str
    function: Callable[..., Any]  # takes a call's arguments as keywords
    schema: Callable[[], dict[str, Any]]  # in OpenAI's form; asked for once in a job

    @classmethod
    def of_schema(cls, name: str, function: Callable[..., Any], description: str, parameters: dict[str, Any]) -> "Tool":
        described = {"name": name, "description": description, "parameters": {"properties": {}} | parameters}
        return cls(name, function, lambda: {"type": "function", "function": described})


class Toolbox(Protocol):
    """One is made in each episode's process, when it is first needed."""

    def tools(self) -> list[Tool] | Awaitable[list[Tool]]: ...

    def close(self) -> Any: ...


class Environment(Toolbox, Protocol):
    @property
    def shown(self) -> object:
        """What reward functions get in `environments`."""

    def reset(self, row: dict[str, Any]) -> Any:
        """Text for the end of the prompt, or None."""

    def reward(self) -> Any:
        """A number, or None."""


@runtime_checkable
class Program(Toolbox, Protocol):
    """An environment that calls the model itself."""

    shown: object

    def play(self, row: dict[str, Any], base_url: str, api_key: str) -> Any:
        """The episode's reward."""
