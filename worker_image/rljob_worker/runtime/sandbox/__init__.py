"""Runs model-written Python under Landlock and seccomp. docs/sandbox.md says what that stops."""

from rljob_worker.runtime.sandbox.outcome import Ran, SandboxError
from rljob_worker.runtime.sandbox.runner import Sandbox

__all__ = ["Ran", "Sandbox", "SandboxError"]
