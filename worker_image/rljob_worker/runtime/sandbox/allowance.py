"""Answers the system calls that the kernel refers to us. See seccomp_unotify(2).

Only their number and registers are looked at, which the code cannot change while it waits.
"""

import errno
import fcntl
import signal
import struct
from contextlib import suppress

from rljob_api.spec.sandbox import SandboxLimits
from rljob_worker.runtime.sandbox.calls import SIGNALLING, number_of

_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION, _RESPONSE = struct.Struct("=Q8xi12x6Q"), struct.Struct("=QqiI")
_CLONE = number_of("clone")
_SIGNAL_PLACES = {number_of(name): place for name, place in SIGNALLING.items()}


class Allowance:
    """The threads and files that one run has left. The kernel's own counts are by user, and do not bind root."""

    def __init__(self, limits: SandboxLimits, pid: int) -> None:
        self._threads, self._files, self._pid = limits.max_threads, limits.max_files, pid

    def answer(self, listener: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        with suppress(FileNotFoundError, InterruptedError):  # a signal has ended the call
            fcntl.ioctl(listener, _RECEIVE, notification)
            identity, call, *arguments = _NOTIFICATION.unpack(notification)
            error = self._refusal(call, arguments)
            fcntl.ioctl(listener, _SEND, bytearray(_RESPONSE.pack(identity, 0, -error, 0 if error else _CONTINUE)))

    def _refusal(self, call: int, arguments: list[int]) -> int:
        """An error number, or 0."""
        if call in _SIGNAL_PLACES:
            # With no SIGKILL of its own, the code cannot pass its end off as a failure of ours.
            number = arguments[_SIGNAL_PLACES[call]]
            harmless = arguments[0] == self._pid and number < signal.SIGRTMIN and number != signal.SIGKILL
            return 0 if harmless else errno.EPERM
        if call == _CLONE:
            self._threads -= 1
            return errno.EAGAIN if self._threads < 0 else 0
        self._files -= 1
        return errno.EDQUOT if self._files < 0 else 0
