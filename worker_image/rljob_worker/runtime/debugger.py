"""Lets `breakpoint()` reach the terminal of `rljob score` and `rljob sample` from the processes of users' code.

The command lends its standard input and error to one process at a time, and stops enforcing deadlines.
"""

import io
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_ADDRESS_VARIABLE = "RLJOB_DEBUGGER"
_QUIT = b"q"
_QUIT_SIGNAL = signal.SIGUSR1  # a command in the background ignores SIGINT
_used = threading.Event()


def was_used() -> bool:
    """Whether code has stopped at a breakpoint. Others have waited for it, so nothing counts as late any more."""
    return _used.is_set()


@contextmanager
def lending_the_terminal() -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="rljob-") as folder:  # only this user can reach its socket
        address = os.environ[_ADDRESS_VARIABLE] = os.path.join(folder, "debugger")
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            os.environ["PYTHONBREAKPOINT"] = f"{__name__}.{set_trace.__name__}"
        signal.signal(_QUIT_SIGNAL, signal.default_int_handler)
        with socket.create_server(address, family=socket.AF_UNIX, backlog=4096) as listener:
            threading.Thread(target=_lend, args=[listener], daemon=True).start()
            yield


def _lend(listener: socket.socket) -> None:
    with suppress(OSError):
        while True:
            with listener.accept()[0] as borrower:
                _used.set()
                with suppress(ConnectionError):
                    socket.send_fds(borrower, [b"."], [0, 2])
                    if borrower.recv(1) == _QUIT:
                        os.kill(os.getpid(), _QUIT_SIGNAL)
                        return


def set_trace() -> None:
    """What `breakpoint()` calls."""
    import pdb

    class Borrowing(pdb.Pdb):
        """It keeps the terminal while it steps, and gives it back when it continues."""

        _lender: socket.socket | None = None

        def interaction(self, *arguments: Any) -> None:
            signal.setitimer(signal.ITIMER_REAL, 0)  # a tool's deadline
            if self._lender is None:
                self._lender = socket.socket(socket.AF_UNIX)
                self._lender.connect(os.environ[_ADDRESS_VARIABLE])
                given, shown = socket.recv_fds(self._lender, 1, 2)[1]
                # Unbuffered, or it would swallow commands that are meant for the next process.
                self.stdin, self.stdout = _Lines(given), os.fdopen(shown, "w", buffering=1)
            own, sys.stdin = sys.stdin, self.stdin  # for `interact`
            try:
                super().interaction(*arguments)
            finally:
                sys.stdin = own

        def set_continue(self) -> None:
            super().set_continue()
            if self._lender:
                self._lender.close()
            self._lender = None

        def set_quit(self) -> None:
            if self._lender:
                self._lender.send(_QUIT)
            super().set_quit()

    debugger = Borrowing(stdout=sys.stderr, nosigint=True)  # with `stdout`, it reads from `stdin` and not by input()
    debugger.set_trace(sys._getframe(1))


class _Lines(io.TextIOWrapper):
    def __init__(self, descriptor: int) -> None:
        self._raw = io.FileIO(descriptor)
        super().__init__(self._raw)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._raw.readline(size).decode(errors="replace")
