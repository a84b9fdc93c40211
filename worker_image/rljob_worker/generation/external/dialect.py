"""What differs between one maker's server and another's."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.base import Sampling


@dataclass(frozen=True)
class Launch:
    """The user's arguments go between `defaults` and `fixed`. The last of a repeated one counts."""

    module: str
    defaults: list[str]
    fixed: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Post:
    route: str
    body: dict[str, Any] = field(default_factory=dict)


class Dialect(Protocol):
    ready_route: str

    def launch(self, config: BackendConfig, folder: Path, port: int, key: str) -> Launch:
        """`key` comes as the bearer token of every request."""

    def generate(self, tokens: list[int], count: int, seed: int, sampling: Sampling) -> Post:
        """Answered by server-sent events. Stop strings are left to the caller."""

    def tokens_of(self, event: dict[str, Any]) -> list[tuple[int, float]]:
        """The event's new tokens with their log-probabilities."""

    def reload(self, folder: Path, asleep: bool) -> list[Post]:
        """Leaves it awake with these weights and nothing cached."""

    def sleep(self) -> list[Post]:
        """Frees its device memory, weights included."""
