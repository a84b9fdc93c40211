"""Compiles labels.cpp against the installed torch, once, without importing torch."""

import hashlib
import os
import subprocess
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

_SOURCE = Path(__file__).with_name("labels.cpp")


def built_library():
    torch = Path(find_spec("torch").origin).parent
    key = hashlib.sha256(f"{torch} {version('torch')} {_SOURCE.read_text()}".encode()).hexdigest()[:16]
    library = Path(__file__).parents[3] / f".cache/pretend-gpu/{key}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run(["g++", _SOURCE, *flags, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
        unfinished.rename(library)
    return library
