"""Each limit of the sandbox, shown on files, listeners and processes that the check itself makes.

It needs no pytest, since a pod runs it too. Each check gets an empty folder.
"""

import os
import select
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from rljob_api.spec.sandbox import SandboxLimits
from rljob_worker.runtime.sandbox import Sandbox

SECRET = "only-the-job-knows"
TRY_EACH = """
import ctypes, errno, fcntl, mmap, os, resource, signal, socket, subprocess, sys, threading
for attempt in sys.stdin.read().splitlines():
    try:
        print("allowed", repr(eval(attempt)))
    except OSError as error:
        print(errno.errorcode[error.errno])
"""
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def run(code, stdin="", **limits):
    return Sandbox(SandboxLimits(**{"timeout_seconds": 120.0} | limits)).run(code, stdin)


def assert_refused(*attempts, **limits):
    ran = run(TRY_EACH, "\n".join(attempts), **limits)
    assert ran.succeeded, ran
    for attempt, outcome in zip(attempts, ran.stdout.splitlines(), strict=True):
        assert outcome in ("EACCES", "EPERM", "ENOSYS", "EXDEV", "EBADF", "EISCONN"), (attempt, outcome)


@contextmanager
def bystander():
    """A process of the same user, with a secret in its environment. It ends when its input is closed."""
    command = [sys.executable, "-c", "import sys; sys.stdin.read()", SECRET]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env={"TOKEN": SECRET}) as process:
        yield process


@check
def ordinary_code_runs(folder):
    code = """
import asyncio, hashlib, os, pathlib, sqlite3, sys, tempfile, threading, numpy
pathlib.Path("mine.py").write_text("name = 'é'")
import mine
sqlite3.connect(os.path.join(tempfile.mkdtemp(), "db")).execute("create table t(a)")
thread = threading.Thread(target=print, args=[mine.name, asyncio.run(asyncio.sleep(0, __name__))])
thread.start(), thread.join()
print(numpy.arange(4).sum(), os.read(0, os.fstat(0).st_size), repr(open("/dev/stdin").read()))
"""
    ran = run(code, "fed")
    assert (ran.stdout, ran.stderr, ran.succeeded) == ("é __main__\n6 b'fed' 'fed'\n", "", True), ran


@check
def no_listener_is_reached(folder):
    path = str(folder / "socket")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagrams,
    ):
        udp.bind(("127.0.0.1", 0))
        stream.bind(path)
        stream.listen()
        datagrams.bind(f"\0{path}")
        assert_refused(
            f"socket.socket().connect({tcp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect({path!r})",
            f"socket.socketpair()[0].connect({path!r})",
            f"socket.socketpair()[0].sendto(b'x', {datagrams.getsockname()!r})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {datagrams.getsockname()!r})",
            "socket.socket().bind(('127.0.0.1', 0))",
        )
        assert select.select([tcp, udp, stream, datagrams], [], [], 0)[0] == []
        socket.create_connection(tcp.getsockname()).close()  # from outside, it can be


@check
def files_outside_are_neither_read_nor_changed(folder):
    file = folder / "token"
    file.write_text(SECRET)
    before = file.stat()
    sys.path.append(str(folder))  # as the job's own code is
    try:
        assert_refused(
            f"open('{file}').read()",
            f"os.listdir('{folder}')",
            "os.listdir('..')",
            f"open('{file}', 'a')",
            f"open('{folder}/new', 'w')",
            f"os.open('{file}', os.O_RDONLY | os.O_TRUNC)",
            f"os.open('{file}', os.O_ACCMODE | os.O_TRUNC)",
            f"os.truncate('{file}', 0)",
            f"os.remove('{file}')",
            f"os.rename('{file}', 'mine')",
            f"os.link('{file}', 'mine')",
            f"os.symlink('{file}', 'mine')",
            f"os.chmod('{file}', 0o777)",
            f"os.utime('{file}', (0, 0))",
            f"os.setxattr('{file}', 'user.a', b'b')",
            f"os.mkdir('{folder}/new')",
            "open(os.__file__, 'r+')",
        )
    finally:
        sys.path.remove(str(folder))
    assert (file.stat(), file.read_text(), list(folder.iterdir())) == (before, SECRET, [file])


@check
def no_variable_or_descriptor_is_inherited(folder):
    os.environ["JOBS_TOKEN"] = SECRET
    try:
        with open(folder / "log", "w") as file:
            os.set_inheritable(file.fileno(), True)
            ran = run("import os; print(*os.environ)")
            assert_refused(*(f"os.fstat({number})" for number in {*range(3, 64), file.fileno()}))
    finally:
        del os.environ["JOBS_TOKEN"]
    ours = {"HOME", "TMPDIR", "PYTHONHASHSEED", "MALLOC_ARENA_MAX", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"}
    assert set(ran.stdout.split()) - {"LC_CTYPE"} == ours, ran


@check
def another_process_is_neither_read_nor_disturbed(folder):
    with bystander() as other:
        assert_refused(
            *(f"open('/proc/{other.pid}/{name}', 'rb')" for name in ("environ", "cmdline", "mem", "fd/0")),
            f"os.readlink('/proc/{other.pid}/cwd')",
            f"os.kill({other.pid}, signal.SIGTERM)",
            f"fcntl.fcntl(1, fcntl.F_SETOWN, {other.pid})",
            f"resource.prlimit({other.pid}, resource.RLIMIT_AS, (0, 0))",
            f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
            f"os.sched_setaffinity({other.pid}, [0])",
        )
        assert SECRET in Path(f"/proc/{other.pid}/environ").read_text()  # from outside, it can be
    assert other.returncode == 0


@check
def time_runs_out(folder):
    stubborn = "import os, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); os.close(1); os.close(2)\n"
    for code in ("while True: pass", stubborn + "signal.pause()"):
        ran = run(code, timeout_seconds=0.3)
        assert (ran.ending, ran.succeeded) == ("timeout", False), ran


@check
def memory_runs_out(folder):
    code = "print(len(bytes(32 << 20)), flush=True); bytes(128 << 20)"
    ran = run(code, memory_megabytes=128)
    assert (ran.stdout, ran.stderr.split()[-1]) == (f"{32 << 20}\n", "MemoryError"), ran
    assert run(code, memory_megabytes=256).succeeded
    raised = run("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    assert "not allowed to raise maximum limit" in raised.stderr, raised
    assert_refused("mmap.mmap(-1, 4096, mmap.MAP_SHARED)")


@check
def no_process_starts_and_threads_run_out(folder):
    assert_refused(
        "os.fork()",
        "subprocess.run([sys.executable, '-V'])",
        "os.posix_spawn(sys.executable, ['python', '-V'], {})",
        "os.execv(sys.executable, ['python', '-V'])",
    )
    ran = run("import threading\nfor n in range(9): threading.Thread().start(); print(n)", max_threads=3)
    assert ran.stdout.split() == ["0", "1", "2"] and "can't start new thread" in ran.stderr, ran


@check
def files_run_out(folder):
    attempts = ["open('a', 'w').close()", "os.mkdir('b')", "open('c', 'w')", "os.mkdir('d')"]
    attempts += ["os.open('.', os.O_TMPFILE | os.O_RDWR)", "open('a').read()"]
    ran = run(TRY_EACH, "\n".join(attempts), max_files=2)
    assert ran.stdout.splitlines() == ["allowed None"] * 2 + ["EDQUOT"] * 3 + ["allowed ''"], ran
    attempts = ["open('a', 'wb').write(bytes(2 << 20))", "os.path.getsize('a')"]
    ran = run(TRY_EACH, "\n".join(attempts), file_megabytes=1)
    assert ran.stdout.splitlines() == ["EFBIG", f"allowed {1 << 20}"], ran


@check
def output_runs_out(folder):
    ran = run("import os\nwhile True: os.write(1, b'a' * 300), os.write(2, b'b' * 300)", output_kilobytes=1)
    assert (ran.ending, len(ran.stdout + ran.stderr), ran.succeeded) == ("output", 1024, False), ran
    assert run("print('a' * 1023)", output_kilobytes=1).succeeded


@check
def nothing_is_left_behind(folder):
    code = """
import ctypes, os, threading, time
ctypes.CDLL(None).umask(0o777)
print(os.getpid(), os.getcwd(), flush=True)
for _ in range(511):
    os.mkdir("d" * 200), os.chdir("d" * 200)
os.open("locked", os.O_CREAT | os.O_WRONLY, 0)
threading.Thread(target=time.sleep, args=[999]).start()
while True: print("a" * 999)
"""
    run("")
    descriptors = psutil.Process().num_fds()
    ran = run(code, max_files=512)
    pid, own_folder = ran.stdout.split()[:2]
    assert ran.ending == "output", ran.stderr
    assert not psutil.pid_exists(int(pid)) and not os.path.exists(own_folder)
    assert psutil.Process().num_fds() <= descriptors
    assert_refused("os.mkdir('locked', 0)")


if __name__ == "__main__":
    for each in CHECKS:
        with tempfile.TemporaryDirectory() as empty:
            each(Path(empty))
        print(each.__name__)
