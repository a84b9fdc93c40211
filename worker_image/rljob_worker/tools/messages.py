"""What an episode's process answers."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Offer:
    """A tool, as the model is shown it."""

    schema: dict[str, Any]
    timeout: float
    toolbox: int | None  # its place in agent.tools; None for the environment's own

    @property
    def name(self) -> str:
        name: str = self.schema["function"]["name"]
        return name


@dataclass(frozen=True)
class Result:
    content: str
    failed: bool = False
    ends_episode: bool = False

    @classmethod
    def of_error(cls, text: str) -> "Result":
        return cls(str({"error": text}), failed=True)  # as TRL words it
