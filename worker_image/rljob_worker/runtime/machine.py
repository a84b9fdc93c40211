"""What a process asks of the operating system: its CPUs, its allocator, and an end when its parent ends."""

import ctypes
import math
import os
import platform
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TUNABLES, _NO_SMALL_BLOCK_CACHES = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_KERNELS_KEPT = 32  # a micro-batch needs about 15, which all its layers share
_CGROUPS = Path("/sys/fs/cgroup")


def die_with_parent(parent: int, signal_number: int = signal.SIGKILL) -> None:
    """Call it first thing in a child. On Linux, the thread that started the child counts as the parent."""

    def signal_if_orphaned() -> bool:
        if orphaned := os.getppid() != parent:
            os.kill(os.getpid(), signal_number)
        return orphaned

    def watch() -> None:
        while not signal_if_orphaned():
            time.sleep(0.2)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal_number))
        signal_if_orphaned()
    else:
        threading.Thread(target=watch, daemon=True).start()


def usable_cpus(cgroups: Path = _CGROUPS) -> int:
    """A container sees all of its node's CPUs, however few its quota lets it use."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    match _words(cgroups / "cpu.max") or _words(cgroups / "cpu/cpu.cfs_quota_us", cgroups / "cpu/cpu.cfs_period_us"):
        case [quota, period] if quota.isdecimal():
            return max(1, min(cpus, math.floor(int(quota) / int(period))))
    return cpus


def free_memory(cgroups: Path = _CGROUPS) -> int:
    """In bytes, within the container's limit."""
    free = psutil.virtual_memory().available
    old_style = (cgroups / "memory" / name for name in ("memory.limit_in_bytes", "memory.usage_in_bytes"))
    match _words(cgroups / "memory.max", cgroups / "memory.current") or _words(*old_style):
        case [limit, used] if limit.isdecimal():
            return max(0, min(free, int(limit) - int(used)))
    return free


def has_intel_cpu() -> bool:
    return "GenuineIntel" in _words(Path("/proc/cpuinfo"))


def out_of_memory_kills(cgroups: Path = _CGROUPS) -> int:
    """How many of this container's processes the kernel has killed for lack of memory."""
    words = _words(cgroups / "memory.events", cgroups / "memory/memory.oom_control")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, so every step on a CPU would fault all its tensors in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def keep_few_kernels() -> None:
    """oneDNN, and torch's layer over it, each keep 1,024 shapes' kernels, and every micro-batch brings new shapes.

    They lie in the gaps between tensors, so memory would grow with the batch. Call it before torch computes.
    """
    if platform.machine() == "x86_64":  # other processors have other kernels, which layers may not share
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, str(_KERNELS_KEPT))


def restart_without_small_block_caches() -> None:
    """glibc's caches of small blocks pin the gaps between tensors, which can double a CPU trainer's memory.

    It reads the setting only when a program starts. What this process starts later does not inherit it.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    if os.environ.get(_TUNABLES) == _NO_SMALL_BLOCK_CACHES:
        del os.environ[_TUNABLES]
    elif _TUNABLES not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {_TUNABLES: _NO_SMALL_BLOCK_CACHES})


def _words(*files: Path) -> list[str]:
    return [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
