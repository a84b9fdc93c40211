"""The job of the data path's benchmark, and its stand-in server. It runs on today's source and on 0.1.0's."""

import asyncio
import functools
import os
import re
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import psutil

VOCABULARY = 8
SAMPLES, PROMPT_TOKENS, COMPLETION_TOKENS = 16, 256, 31_000

_idle: dict[psutil.Process, int] = {}


def by_place(completions: list[str], **_: Any) -> list[int]:
    return list(range(len(completions)))


def idle_levels(step: int) -> None:
    for process in (*_ranks(), *psutil.Process().children(recursive=True)) if step == 1 else ():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # the peak starts anew
        _idle[process] = _peak(process)


def peaks(step: int, metrics: object) -> dict[str, float]:
    children = sum(_peak(each) - _idle.get(each, 0) for each in psutil.Process().children(recursive=True))
    ranks = {f"above_idle/{number}": _peak(rank) - _idle[rank] for number, rank in enumerate(_ranks())}
    spent = sum(float(file.read_text()) for file in Path().glob("model-seconds-*"))
    return ranks | {"above_idle/children": children, "model_seconds_so_far": spent}


def _time_the_model() -> None:
    """Each rank keeps the processor time of its forward and backward passes in a file."""
    import torch

    from rljob_worker.modeling.network import Network

    spent, file = 0.0, os.open(f"model-seconds-{os.getpid()}", os.O_WRONLY | os.O_CREAT)

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            nonlocal spent
            start, result = time.thread_time(), function(*arguments, **keywords)
            spent += time.thread_time() - start
            os.pwrite(file, f"{spent:12.4f}".encode(), 0)
            return result

        return call

    for owner, name in ((Network, "hidden_states"), (Network, "read"), (torch.Tensor, "backward")):
        setattr(owner, name, timed(getattr(owner, name)))


def _ranks() -> list[psutil.Process]:
    return sorted(psutil.Process(os.getppid()).children(), key=lambda rank: rank.pid != os.getpid())


def _peak(process: psutil.Process) -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) << 10


class _Canned:
    """A generation backend that answers at once."""

    warnings = ()

    def __init__(self) -> None:
        import numpy as np

        self._step, chance = 0, np.random.default_rng(0)
        self._tokens = array("i", chance.integers(1, VOCABULARY, 2 * COMPLETION_TOKENS).tolist())
        self._logprobs = array("f", chance.uniform(-2.2, -2, COMPLETION_TOKENS).tolist())

    async def load(self, folder: Path, step: int) -> None:
        self._step = step

    async def generate(self, requests: list[Any]) -> list[Any]:
        from rljob_worker.generation.base import Completion

        completions = [Completion(finish="stop") for _ in requests]
        for request, completion in zip(requests, completions, strict=True):
            start = request.seed % COMPLETION_TOKENS
            completion.token_ids.extend(self._tokens[start : start + COMPLETION_TOKENS])
            completion.logprobs.extend(self._logprobs)
            completion.versions.extend(array("i", [self._step]) * COMPLETION_TOKENS)
        return completions

    async def interrupt(self) -> None:
        """Nothing is ever under way."""

    def check(self) -> None:
        """It cannot die."""

    async def close(self) -> None:
        """It holds nothing."""


def _serve() -> None:
    from rljob_api.protocol import ASSIGNMENT_VARIABLE, Assignment
    from rljob_worker.generation import server, service

    assignment = Assignment.model_validate_json(os.environ[ASSIGNMENT_VARIABLE])
    asyncio.run(server._serve(_Canned(), service.Pulse(), assignment, 600))


def _run() -> None:
    from rljob.local.order import place_jobs
    from rljob.local.process import Process, start_python
    from rljob.local.runner import LocalRun
    from rljob_api.manifest import load_manifest
    from rljob_api.protocol import ASSIGNMENT_VARIABLE, Assignment

    def start(environment: Mapping[str, str], directory: Path, log: IO[bytes] | None) -> Process:
        if Assignment.model_validate_json(environment[ASSIGNMENT_VARIABLE]).role == "trainer":
            return start_python(environment, directory, log)
        command = [sys.executable, "-P", __file__, "serve"]
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    manifest = load_manifest(Path("job.yaml"))
    with LocalRun(manifest, *place_jobs(manifest, "output"), starter=start) as run:
        while not run.over:
            run.tick()
            time.sleep(1)
    if run.status.phase != "Succeeded":
        raise SystemExit(f"The job failed: {run.status.message}")


if __name__ == "__main__":
    _serve() if sys.argv[1:] else _run()
elif "torch" in sys.modules and "RANK" in os.environ:  # a rank that loads the hooks
    _time_the_model()
