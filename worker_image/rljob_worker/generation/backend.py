"""What the generation server drives: the built-in generator, vLLM or SGLang."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from rljob_api.plan import Generation
from rljob_api.spec import RLJobSpec
from rljob_worker.generation.base import Generator


@dataclass(frozen=True)
class BackendConfig:
    spec: RLJobSpec
    generation: Generation
    accelerator: Literal["cpu", "cuda"]
    on_progress: Callable[[], None]  # called whenever it gets on with any request
    first_device: int = 0  # among those that this process sees

    @property
    def dtype(self) -> str:
        return self.spec.models.actor.dtype or ("bfloat16" if self.accelerator == "cuda" else "float32")

    @property
    def shares_gpu(self) -> bool:
        return self.accelerator == "cuda" and not self.generation.decoupled


class InvalidRequest(Exception):
    """A request that no server of this job could run."""


class BackendFailed(Exception):
    """The backend died or hangs. What it holds is unknown, so it is never used again."""


class Backend(Generator, Protocol):
    warnings: tuple[str, ...]  # for the job's status
    prefilled_tokens: int | None  # None if it does not tell

    async def load(self, folder: Path, step: int) -> None:
        """Takes a version's weights and forgets all that it cached. Nothing is running. The first call starts it."""

    async def interrupt(self) -> None:
        """Every running `generate` returns what it has."""

    def check(self) -> None:
        """Raises if it has died."""

    async def close(self) -> None: ...
