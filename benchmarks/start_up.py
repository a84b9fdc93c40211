"""How long the commands that should feel instant take, beside a Python that does nothing."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

_EXAMPLE = str(Path(__file__).parents[1] / "examples/sentiment.yaml")
_COMMANDS = {
    "python": ["-c", ""],
    "rljob --help": ["-m", "rljob", "--help"],
    "rljob plan": ["-m", "rljob", "plan", _EXAMPLE],
}


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    for name, arguments in _COMMANDS.items():
        times = []
        for _ in range(9):
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            times.append(time.perf_counter() - start)
        print(f"{name:<13} median {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
