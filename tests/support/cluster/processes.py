"""Server processes that log to files and do not outlive the test run."""

import shutil
import socket
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from tests.support.cluster.programs import program
from tests.support.cluster.waiting import wait_for

# On Linux the kernel ends the servers even when the test run is killed.
DIE_WITH_PARENT = ["setpriv", "--pdeathsig=KILL"] if shutil.which("setpriv") else []


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Servers:
    """Running programs by name. Each logs to NAME.log in the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, **flags: object) -> None:
        """Start a program; `data_dir=x` becomes `--data-dir=x`."""
        arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        with (self._folder / f"{name}.log").open("ab") as log:
            self._running[name] = subprocess.Popen(
                [*DIE_WITH_PARENT, program(name), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        """Wait for a condition, and give up at once, with its log, when a server ends."""

        def met() -> object:
            for name, process in self._running.items():
                if process.poll() is not None:
                    log = (self._folder / f"{name}.log").read_text(errors="replace")
                    raise RuntimeError(f"{name} ended with {process.returncode}:\n{log[-3000:]}")
            return condition()

        wait_for(met, what, timeout=300)

    def kill(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def kill_all(self) -> None:
        for name in reversed(list(self._running)):
            self.kill(name)
