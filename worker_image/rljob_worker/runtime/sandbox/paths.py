"""The files that the code may open, as a Landlock ruleset."""

import ctypes
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager

from landlock import FSAccess, Ruleset

_SYSTEM_FOLDERS = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo")
_SYSTEM_FILES = ("/etc/ld.so.cache", "/dev/urandom")


@contextmanager
def ruleset_for(folder: str) -> Iterator[int]:
    """The ruleset's descriptor. It is built here, since importing the library would double a run's start-up time."""
    # Not sys.path, which also holds the job's own folders.
    libraries = [sysconfig.get_path("stdlib"), os.path.join(sys.base_prefix, "lib"), *site.getsitepackages()]
    ctypes.set_errno(0)  # the library takes any earlier error for its own
    ruleset = Ruleset()
    try:
        read = FSAccess.READ_FILE | FSAccess.READ_DIR
        ruleset.allow(*filter(os.path.isdir, (*libraries, *_SYSTEM_FOLDERS)), rules=read)
        ruleset.allow(*filter(os.path.exists, _SYSTEM_FILES), rules=FSAccess.READ_FILE)
        ruleset.allow(os.devnull, rules=FSAccess.READ_FILE | FSAccess.WRITE_FILE)
        ruleset.allow(folder)
        yield ruleset._fd
    finally:
        os.close(ruleset._fd)
