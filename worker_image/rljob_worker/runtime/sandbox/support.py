"""Whether this machine has what the sandbox stands on."""

import ctypes
import importlib
import platform

from rljob_api.errors import UserError

_NEEDS = "Linux 5.13 or newer on x86-64 or Arm64"


def unavailable(cause: str, fix: str) -> UserError:
    return UserError(f"model-written code needs the sandbox, but {cause}. {fix}", "SandboxUnavailable")


def require_support() -> None:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise unavailable(
            f"this is {platform.system()} on {platform.machine()}",
            f"Run the job on a cluster, or in a container or virtual machine with {_NEEDS}.",
        )
    import landlock

    try:
        ctypes.set_errno(0)  # the library takes any earlier error for its own
        landlock.landlock_abi_version()
    except OSError as error:
        raise unavailable(
            f"the kernel offers no Landlock ({error.strerror})",
            f"Use {_NEEDS}, with `landlock` in its `lsm=` boot parameter, and a seccomp profile that allows the "
            "landlock_* calls.",
        ) from None
    try:
        importlib.import_module("pyseccomp")
    except RuntimeError:
        raise unavailable("libseccomp is missing", "Install it, as with `apt-get install libseccomp2`.") from None
