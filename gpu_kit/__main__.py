"""Runs the named parts, or all. Each has under eight minutes, and one that fails does not stop the next."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from gpu_kit import ROOT
from gpu_kit.environment import offline_environment

_SECONDS, _LAST_WORDS_SECONDS = 450, 15
_REPORTED_LINES = 60
_TESTS = {
    "conformance": ["tests/gpu/test_training.py", "tests/gpu/test_generation.py"],
    "architectures": ["tests/gpu/test_architectures.py"],
    "learning": ["tests/gpu/test_jobs.py", "-k", "learn"],
    "resume": ["tests/gpu/test_jobs.py", "-k", "resumes"],
}
_BENCHMARKS = ("grpo", "sft", "dpo")
_DESCRIBE = """
import platform, torch, transformers
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "")
print(f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}")
"""
_NO_GPU = "**No GPU.** The tests ran on the pretend device, and the benchmarks on the CPU with a tiny model"


def main() -> int:
    parts = (*_TESTS, *_BENCHMARKS)
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--output", type=Path, default=os.environ.get("OUT") or ROOT / "outputs/gpu")
    arguments = parser.parse_args()
    for name in set(arguments.parts) - set(parts):
        parser.error(f"there is no part {name}. Choose from {', '.join(parts)}.")
    if not find_spec("torch"):
        parser.error(f"{sys.executable} has no torch. Name another with PYTHON=, or delete .gpu-kit to use .venv.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    report, passed = arguments.output / "report.md", []
    with tempfile.TemporaryDirectory() as scratch:
        environment = offline_environment(Path(scratch))
        gpu, versions = subprocess.check_output([sys.executable, "-c", _DESCRIBE], text=True).splitlines()[-2:]
        _add(report, f"# {time.strftime('%Y-%m-%d %H:%M')}\n\n{gpu or _NO_GPU}. {versions}.")
        for name in arguments.parts or parts:
            log, start = arguments.output / f"{name}.log", time.monotonic()
            outcome = _run(_command(name, bool(gpu)), environment, log)
            passed.append(outcome == "passed")
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-_REPORTED_LINES:])
            _add(report, f"## {name}: {outcome} in {time.monotonic() - start:.0f} s\n\n```\n{tail}\n```")
    print(f"{sum(passed)} of {len(passed)} parts passed. The report is {report}, beside each part's whole log.")
    return 0 if all(passed) else 1


def _add(report: Path, section: str) -> None:
    """At once, since the machine may go at any moment, and after what earlier commands wrote."""
    print(section, flush=True)
    with report.open("a") as file:
        file.write(f"{section}\n\n")


def _command(part: str, has_gpu: bool) -> list[str]:
    if part in _BENCHMARKS:
        return [sys.executable, "-m", "benchmarks.gpu", part]
    device = [] if has_gpu else ["-p", "tests.support.pretend_gpu.plugin"]
    return [sys.executable, "-m", "pytest", "-v", "--tb=short", "--disable-warnings", *device, *_TESTS[part]]


def _run(command: list[str], environment: dict[str, str], log: Path) -> str:
    with log.open("w") as file:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file)
    try:
        return "failed" if process.wait(_SECONDS) else "passed"
    except psutil.TimeoutExpired:
        members = (*process.children(recursive=True), process)
        process.send_signal(signal.SIGINT)  # on which pytest still prints the failures so far
        for member in psutil.wait_procs(members, _LAST_WORDS_SECONDS)[1]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        return "ran out of time"


if __name__ == "__main__":
    sys.exit(main())
