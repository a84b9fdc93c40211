"""Our end of one run's process."""

import marshal
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from rljob_api.spec.sandbox import SandboxLimits
from rljob_worker.runtime.sandbox.allowance import Allowance
from rljob_worker.runtime.sandbox.calls import allowed_calls, number_of, referred_calls
from rljob_worker.runtime.sandbox.outcome import Ending, Ran, SandboxError
from rljob_worker.runtime.sandbox.paths import ruleset_for

_COMMAND = (sys.executable, "-s", "-P", "-B", "-X", "utf8", str(Path(__file__).with_name("child.py")))
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # the same code then gets the same reward
    # Each of glibc's arenas and of a library's threads would take tens of megabytes of the address space.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_FILTERS = {"seccomp": number_of("seccomp"), "referred": referred_calls(), "allowed": allowed_calls()}
_START_SECONDS = 120
_WATCH_MILLISECONDS = 50


def run_confined(code: str, stdin: str, limits: SandboxLimits, closed: threading.Event) -> Ran:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rljob-sandbox-"))
        ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        with theirs:
            process = stack.enter_context(_start(code, stdin, limits, folder, theirs.fileno()))
            stack.callback(process.kill)
        ours.settimeout(_START_SECONDS)
        _, listeners, _, _ = socket.recv_fds(ours, 1, 1)
        for listener in listeners:
            stack.callback(os.close, listener)
        if not ours.recv(1):
            said = process.communicate(timeout=_START_SECONDS)[1].decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(f"the sandbox did not start: {said or f'exit code {process.returncode}'}")
        return _watch(process, listeners[0], limits, closed)


def _start(code: str, stdin: str, limits: SandboxLimits, folder: str, channel: int) -> subprocess.Popen[bytes]:
    # The input is a file, since fast readers ask for its size. In the folder, /dev/stdin can be opened too.
    with ruleset_for(folder) as ruleset, tempfile.TemporaryFile() as request, tempfile.TemporaryFile(dir=folder) as fed:
        most = {resource.RLIMIT_AS: limits.memory_megabytes << 20, resource.RLIMIT_FSIZE: limits.file_megabytes << 20}
        marshal.dump({"code": code, "socket": channel, "ruleset": ruleset, "limits": most, **_FILTERS}, request)
        fed.write(stdin.encode(errors="replace"))
        request.seek(0)
        fed.seek(0)
        return subprocess.Popen(
            [*_COMMAND, str(request.fileno())],
            stdin=fed,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=(request.fileno(), channel, ruleset),
            cwd=folder,
            env=_ENVIRONMENT | {"HOME": folder, "TMPDIR": folder},
            umask=0o077,
            start_new_session=True,
        )


def _watch(process: subprocess.Popen[bytes], listener: int, limits: SandboxLimits, closed: threading.Event) -> Ran:
    assert process.stdout and process.stderr
    printed = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
    allowance, room, deadline = Allowance(limits, process.pid), limits.output_bytes, time.monotonic() + limits.timeout
    watched, open_streams = select.poll(), len(printed)
    for descriptor in (listener, *printed):
        watched.register(descriptor, select.POLLIN)

    def ended_by(ending: Ending) -> Ran:
        process.kill()
        stdout, stderr = (text.decode(errors="replace") for text in printed.values())
        return Ran(stdout, stderr, ending, process.wait())

    while not closed.is_set():
        late, status = time.monotonic() > deadline, process.poll()
        events = watched.poll(0 if status is not None else _WATCH_MILLISECONDS if open_streams else 1)
        for descriptor, event in events:
            if not event & select.POLLIN:
                watched.unregister(descriptor)
                open_streams -= descriptor in printed
            elif descriptor == listener:
                allowance.answer(listener)
            else:
                chunk = os.read(descriptor, 1 << 16)
                printed[descriptor] += chunk[:room]
                if (room := room - len(chunk)) < 0:
                    return ended_by("output")
        if status is None and late:
            return ended_by("timeout")
        if status == -signal.SIGKILL:
            raise SandboxError(
                "the sandbox was killed from outside, most likely for lack of memory. "
                "Give the worker more, or lower concurrency or memoryMegabytes"
            )
        if status is not None and not events:
            return ended_by("exit" if status >= 0 else "signal")
    raise SandboxError("the sandbox was closed")
