"""The script of a run's process: it confines itself for good, says so, and only then runs the code.

Every run pays for its imports, so it has few, and none of ours.
"""

import _socket
import ctypes
import marshal
import os
import resource
import sys

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_SIGKILL = 9
_CAPABILITY_VERSION = 0x20080522
_LANDLOCK_RESTRICT_SELF = 446
_SECCOMP_SET_MODE_FILTER, _SECCOMP_NEW_LISTENER = 1, 8
_OPEN_FILES = 64
_FILE_NAME = "<code>"

_libc = ctypes.CDLL(None, use_errno=True)


class _Program(ctypes.Structure):
    _fields_ = (("instructions", ctypes.c_ushort), ("start", ctypes.c_char_p))


def _call(purpose: str, function: str, *arguments: object) -> int:
    result: int = _libc[function](*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        sys.exit(f"{purpose} failed: {os.strerror(ctypes.get_errno())}")
    return result


def _add_filter(seccomp: int, program: bytes, flags: int) -> int:
    pointer = ctypes.byref(_Program(len(program) // 8, program))
    return _call("adding a seccomp filter", "syscall", seccomp, _SECCOMP_SET_MODE_FILTER, flags, pointer)


def _confine(request_file: int) -> str:
    """Returns the code. No descriptor but the standard three is left open."""
    with open(request_file, "rb") as file:
        request = marshal.load(file)
    worker = _socket.socket(fileno=request["socket"])
    _call("following the worker", "prctl", _PR_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)
    with open("/proc/self/oom_score_adj", "wb") as file:
        file.write(b"1000")  # when the pod runs out of memory, this goes before the trainer
    _call("turning core dumps off", "prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    _call("dropping capabilities", "capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())
    _call("giving up new privileges", "prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        sys.exit("a .pth file or sitecustomize started a thread, which would stay unconfined")
    _call("applying Landlock", "syscall", _LANDLOCK_RESTRICT_SELF, request["ruleset"], 0)

    listener = _add_filter(request["seccomp"], request["referred"], _SECCOMP_NEW_LISTENER)
    # This also fails if the worker died before we began to follow it.
    worker.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, bytes(ctypes.c_int(listener)))])
    for limit, most in (request["limits"] | {resource.RLIMIT_NOFILE: _OPEN_FILES}).items():
        resource.setrlimit(limit, (most, most))
    _add_filter(request["seccomp"], request["allowed"], 0)
    os.close(listener)
    os.close(request["ruleset"])
    worker.send(b".")
    worker.close()
    return str(request["code"])


def _run(code: str) -> None:
    """As a script in the working directory would run."""
    sys.modules["_confinement"] = sys.modules["__main__"]  # keeps our own globals alive
    main = sys.modules["__main__"] = type(sys)("__main__")
    sys.argv[:] = [_FILE_NAME]
    sys.path.insert(0, "")
    try:
        exec(compile(code, _FILE_NAME, "exec"), vars(main))
    except Exception as error:
        import linecache
        import traceback

        linecache.cache[_FILE_NAME] = (len(code), None, code.splitlines(keepends=True), _FILE_NAME)
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    _run(_confine(int(sys.argv[1])))
