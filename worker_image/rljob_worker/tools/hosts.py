"""Our end of the processes that run an agent's code."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import Any

from rljob_api.errors import UserError
from rljob_api.spec.agent import AgentSpec
from rljob_worker.runtime import debugger
from rljob_worker.runtime.channel import Channel, Link
from rljob_worker.runtime.pinned_code import pin, pinned
from rljob_worker.tools import nursery
from rljob_worker.tools.base import Broken

_LOAD_SECONDS = 600  # user code may load a model when it is imported
_FORK_SECONDS = 60
_LOOPBACK = "127.0.0.1"


class Lost(Broken):
    """The process crashed, or was killed for taking too long."""


class Host:
    """One episode's process."""

    def __init__(self, link: Link) -> None:
        self._link, self._channel = link, Channel(link)
        self._pid: int | None = None
        self._busy = False
        self.address = ""  # where reward processes reach its environment

    async def greet(self) -> None:
        self._pid, self.address = await self._answer(_FORK_SECONDS)

    async def ask(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        """Calls a method of its Stage. After `seconds` it is killed."""
        self._channel.send((method, *arguments))
        self._busy = True
        answer = await self._answer(seconds)
        self._busy = False
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def close(self) -> None:
        """Waits until it has closed its environment."""
        try:
            with suppress(Lost, OSError):
                if self._busy:
                    self._signal(signal.SIGTERM)
                self._link.hang_up()
                while self._pid:
                    await self._answer(nursery.CLOSE_SECONDS)
        finally:
            self._channel.close()

    async def _answer(self, seconds: float | None) -> Any:
        try:
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._channel.receive(), seconds)
            if self._link.has_message():  # this loop may have been too busy to see it
                return self._link.receive()
            if debugger.was_used():
                return await self._channel.receive()
        except EOFError:
            self._pid = None
            raise Lost("its process crashed") from None
        self._signal(signal.SIGKILL)
        self._pid = None
        raise Lost("it timed out, and its process was killed")

    def _signal(self, number: int) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


class Hosts:
    def __init__(self, spec: AgentSpec) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rljob-")  # only this user can reach its sockets
        self._address = os.path.join(self._folder.name, "agent")
        self._link, theirs = Link.pair()
        direct = {name: ",".join(filter(None, (os.environ.get(name), _LOOPBACK))) for name in ("no_proxy", "NO_PROXY")}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", f"from {nursery.__name__} import main; main()", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # what user code prints goes to the log
            env=os.environ | direct,
            start_new_session=True,
        )
        theirs.close()
        self._link.send((spec, pinned(), self._address))

    async def load(self) -> None:
        try:
            answer = await asyncio.wait_for(Channel(self._link).receive(), _LOAD_SECONDS)
        except (EOFError, TimeoutError):
            raise UserError("spec.agent: its code crashed or hung while it was imported.", "InvalidAgent") from None
        if isinstance(answer, Exception):
            raise answer
        pin(answer)

    async def open(self) -> Host:
        end = socket.socket(socket.AF_UNIX)
        end.connect(self._address)  # without the nursery no episode can run, so that fails the attempt
        await (host := Host(Link(end))).greet()
        return host

    def close(self) -> None:
        self._link.close()
        try:
            self._process.wait(2 * nursery.CLOSE_SECONDS)
        except subprocess.TimeoutExpired:  # it is still importing
            self._process.kill()
            self._process.wait()
        self._folder.cleanup()
