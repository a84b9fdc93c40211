"""Starts the programs in served/."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import filelock

from tests.support.cluster.programs import CACHE

SERVED = Path(__file__).parent / "served"
OPENENV = "0.10.0"


@contextmanager
def serve(name, python=sys.executable):
    """Gives the process and its address. Connections wait in the socket's queue until it is up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([python, SERVED / name, str(listener.fileno())], pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield process, url
    finally:
        process.kill()
        process.wait()


@contextmanager
def nobody_listening():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def openenv_python():
    return environment_python("openenv", OPENENV)


def environment_python(package, version):
    """Its requirements conflict with ours, so it gets an environment in the tests' cache."""
    folder = CACHE / "servers" / f"{package}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    python = folder / "bin" / "python"
    with filelock.FileLock(folder / ".lock"):
        if not (folder / ".complete").exists():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
            subprocess.run([*install, f"{package}=={version}"], check=True)
            (folder / ".complete").touch()
    return python
