"""What differs between one maker's server and another's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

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


@dataclass(frozen=True)
class Shown:
    """A prompt as a server takes it: with one placeholder for each image, and the images as data URLs."""

    prompt: Sequence[int]
    images: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ask:
    tokens: list[int]
    count: int
    seed: int | None  # without one, a server takes its faster sampler
    sampling: Sampling
    experts_from: int | None
    images: tuple[str, ...]
    barred: tuple[int, ...]  # tokens that must not be drawn

    @property
    def logit_bias(self) -> dict[str, float] | None:
        return {str(token): -1e4 for token in self.barred} or None


@dataclass(frozen=True)
class Event:
    stream_id: str
    tokens: list[tuple[int, float]]  # the new ones, with their log-probabilities
    end: Literal["done", "aborted"] | None
    experts: np.ndarray | None  # at the end: [positions, all layers, choices], perhaps flat
    prompt: list[int] | None  # with images, in the first: the tokens that the server made of it


class Dialect(Protocol):
    ready_route: str
    only_repeats_placeholders: bool  # or else it also adds the marks that the processor puts around an image

    def launch(self, config: BackendConfig, folder: Path, port: int, key: str) -> Launch:
        """`key` comes as the bearer token of every request."""

    def generate(self, ask: Ask) -> Post:
        """Answered by server-sent events. Stop strings are left to the caller."""

    def read(self, event: dict[str, Any]) -> Event: ...

    def abort(self, stream_id: str) -> Post:
        """Unlike a closed connection, this lets the stream end with its last event."""

    def reload(self, folder: Path, asleep: bool) -> list[Post]:
        """Leaves it awake with these weights and nothing cached."""

    def sleep(self) -> list[Post]:
        """Frees its device memory, weights included."""
