"""The system calls that the code may make, as two seccomp programs. A call must pass both."""

import errno
import fcntl
import mmap
import os
import resource
import socket
import stat
import tempfile
import termios
from collections.abc import Iterator

import pyseccomp
from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, NOTIFY, Arch, Arg, SyscallFilter

_CLONE_FILES, _CLONE_THREAD = 0x400, 0x10000
_OPEN_FLAGS = {"open": 1, "openat": 2}
_FOLDER_MODE = {"mkdir": 1, "mkdirat": 2}

_HARMLESS = (
    "read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 sendto recvfrom",
    "stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir fchdir",
    "unlink unlinkat rmdir rename renameat ftruncate fsync fdatasync getsockname",
    "brk munmap mremap mprotect madvise futex set_robust_list rseq sched_yield sched_getaffinity exit exit_group",
    "poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait",
    "rt_sigaction rt_sigprocmask rt_sigreturn rt_sigtimedwait rt_sigpending sigaltstack restart_syscall pause",
    "alarm setitimer getitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times",
    "getpid getppid gettid getuid geteuid getgid getegid getrusage getrlimit getrandom uname sysinfo",
)
# Refused in words that a reader understands. Every other call seems not to exist, so libc tries an older one.
_FORBIDDEN = ("socket", "fork", "vfork", "execve", "execveat")

SIGNALLING = {"kill": 1, "tgkill": 2}  # with the place of the signal's number


def number_of(name: str) -> int:
    return int(pyseccomp.resolve_syscall(Arch.NATIVE, name))


def allowed_calls() -> bytes:
    calls = SyscallFilter(ERRNO(errno.ENOSYS))
    for name in (*" ".join(_HARMLESS).split(), *SIGNALLING):
        calls.add_rule(ALLOW, name)
    for name, *conditions in _allowed_with_conditions():
        calls.add_rule(ALLOW, name, *conditions)
    for name in _FORBIDDEN:
        calls.add_rule(ERRNO(errno.EPERM), name)
    calls.add_rule(ERRNO(errno.EPERM), "clone", Arg(0, MASKED_EQ, _CLONE_THREAD, 0))
    return _program(calls)


def referred_calls() -> bytes:
    """These wait for the worker's answer, since a filter can neither count nor know the code's process id."""
    pyseccomp.get_api()  # libseccomp refuses NOTIFY until it has asked the kernel
    calls = SyscallFilter(ALLOW)
    for name in ("clone", *_FOLDER_MODE, *SIGNALLING):
        calls.add_rule(NOTIFY, name)
    for name, place in _OPEN_FLAGS.items():
        for flag in (os.O_CREAT, os.O_TMPFILE & ~os.O_DIRECTORY):
            calls.add_rule(NOTIFY, name, _has(place, flag))
    return _program(calls)


def _allowed_with_conditions() -> Iterator[tuple[str, *tuple[Arg, ...]]]:
    yield "clone", _has(0, _CLONE_THREAD | _CLONE_FILES)
    # Shared memory stays allocated when most of it is unmapped, which would escape the limit on address space.
    yield "mmap", Arg(3, MASKED_EQ, mmap.MAP_SHARED, 0)
    # asyncio needs a pair. A datagram socket could also send to others.
    yield "socketpair", Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM)
    for name, place in _OPEN_FLAGS.items():
        # Before Linux 6.2, Landlock lets a file be emptied by opening it with O_TRUNC and no right to write.
        yield name, Arg(place, MASKED_EQ, os.O_TRUNC, 0)
        for mode in (os.O_WRONLY, os.O_RDWR):
            yield name, Arg(place, MASKED_EQ, os.O_ACCMODE, mode)
    # Its folders stay open to their owner, so that we can remove them.
    yield "umask", Arg(0, MASKED_EQ, stat.S_IRWXU, 0)
    for name, place in _FOLDER_MODE.items():
        yield name, _has(place, stat.S_IRWXU)
    # Not F_SETOWN, which aims signals at other processes.
    for name in ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL", "F_GETLK", "F_SETLK"):
        yield "fcntl", Arg(1, EQ, getattr(fcntl, name))
    for request in (termios.TCGETS, termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD):
        yield "ioctl", Arg(1, EQ, request)
    # Its own limits: to read, or to set below the hard ones. RLIMIT_CPU would end it as the OOM killer does.
    yield "prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0)
    for limit in (resource.RLIMIT_STACK, resource.RLIMIT_AS, resource.RLIMIT_DATA):
        yield "prlimit64", Arg(0, EQ, 0), Arg(1, EQ, limit)


def _has(place: int, bits: int) -> Arg:
    return Arg(place, MASKED_EQ, bits, bits)


def _program(calls: SyscallFilter) -> bytes:
    calls.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    with tempfile.TemporaryFile() as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.read()
