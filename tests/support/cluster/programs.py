"""Finds the programs that tests need, and fetches the missing ones from conda-forge."""

import asyncio
import functools
import os
import shutil
from pathlib import Path
from typing import NoReturn

import filelock
import platformdirs
import pytest

CACHE = Path(os.environ.get("RLJOB_TEST_CACHE") or platformdirs.user_cache_dir("rljob-tests"))

_KUBERNETES = "1.34.*"
# A program that is not listed comes from the package of the same name.
_PACKAGES = {
    "kube-apiserver": f"kubernetes-server {_KUBERNETES}",
    "kube-controller-manager": f"kubernetes-server {_KUBERNETES}",
    "kube-scheduler": f"kubernetes-server {_KUBERNETES}",
    "kubelet": f"kubernetes-server {_KUBERNETES}",
    "kube-proxy": f"kubernetes-server {_KUBERNETES}",
    "kubectl": f"kubernetes-client {_KUBERNETES}",
    "helm": "kubernetes-helm",
    "weed": "seaweedfs",
}


def unavailable(reason: str) -> NoReturn:
    """Skip a test that this machine cannot run. In CI that is a failure, unless it is excused."""
    if os.environ.get("CI") and not os.environ.get("RLJOB_TEST_ALLOW_SKIPS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@functools.cache
def program(name: str, package: str | None = None) -> str:
    """The path of a program. `package` is the conda-forge package that holds it."""
    folders = [os.environ.get("KUBEBUILDER_ASSETS", "")]
    # A lone kubectl on the PATH is often too old for the server that we would fetch.
    if not name.startswith("kube") or shutil.which("kube-apiserver"):
        folders.append(os.environ.get("PATH", ""))
    if found := shutil.which(name, path=os.pathsep.join(filter(None, folders))):
        return found
    package = package or _PACKAGES.get(name, name)
    try:
        return str(fetch_package(package) / "bin" / name)
    except Exception as error:  # rattler's errors share no base class
        return shutil.which(name) or unavailable(
            f"{name} is not on the PATH, and conda-forge did not give {package}: {error}"
        )


def fetch_package(package: str) -> Path:
    prefix = CACHE / "programs" / package.replace(" ", "-").rstrip(".*")
    prefix.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(prefix / ".lock"):
        if not (prefix / ".complete").exists():
            asyncio.run(_install(package, prefix))
            (prefix / ".complete").touch()
    return prefix


async def _install(package: str, prefix: Path) -> None:
    import rattler  # a bare GPU machine runs tests without it

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
