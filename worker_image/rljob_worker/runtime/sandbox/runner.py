"""The sandbox as its users see it."""

import subprocess
import threading

from rljob_api.spec.sandbox import SandboxLimits
from rljob_worker.runtime.sandbox.outcome import Ran, SandboxError
from rljob_worker.runtime.sandbox.support import require_support, unavailable


class Sandbox:
    """Making one raises UserError where code cannot be confined. Runs share nothing, and any thread may start one."""

    def __init__(self, limits: SandboxLimits) -> None:
        require_support()
        self._limits, self._closed = limits, threading.Event()
        try:
            self.run("")
        except SandboxError as error:
            fix = "It needs a temporary folder, /proc, and leave to add a seccomp filter with a listener."
            raise unavailable(f"a trial run failed ({error})", fix) from None

    def run(self, code: str, stdin: str = "") -> Ran:
        """Blocks until the run's process and files are gone. Raises SandboxError for a failure of ours."""
        from rljob_worker.runtime.sandbox.process import run_confined  # its libraries load only where they work

        try:
            return run_confined(code, stdin, self._limits, self._closed)
        except (OSError, subprocess.SubprocessError) as error:
            raise SandboxError(f"the sandbox could not run the code: {error}") from error

    def close(self) -> None:
        """Ends the runs that are under way, which raise SandboxError."""
        self._closed.set()
