"""What comes of a run."""

from dataclasses import dataclass
from typing import Literal

Ending = Literal["exit", "signal", "timeout", "output"]


class SandboxError(Exception):
    """The run failed for a reason that is not the code's, and says nothing about it."""


@dataclass(frozen=True)
class Ran:
    """Time and output end a run. At every other limit the code gets an exception, such as MemoryError."""

    stdout: str
    stderr: str
    ending: Ending
    exit_code: int  # below 0 for a signal, as in subprocess

    @property
    def succeeded(self) -> bool:
        return self.ending == "exit" and self.exit_code == 0
