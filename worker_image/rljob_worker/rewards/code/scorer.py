"""Gives 1 to a completion whose code passes all of its row's tests."""

import asyncio
import json
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.records import Row, Sample
from rljob_worker.data.code_tests import CodeTests, code_tests
from rljob_worker.data.problems import BadRow
from rljob_worker.rewards.code.blocks import last_code_block
from rljob_worker.rewards.grade import Grade, Misuse
from rljob_worker.runtime.machine import usable_cpus
from rljob_worker.runtime.sandbox import Sandbox, SandboxError

_HARNESS = Path(__file__).with_name("harness.py").read_text()
_MAX_RUNS = 4


class _CannotPass(Exception):
    """No code could pass these tests here."""


class CodeScorer:
    def __init__(self, spec: RewardSpec, row: Row | None, warn: Callable[[str], None]) -> None:
        """With a row, starting also tries its tests."""
        self._spec, self._row, self._warn = spec, row, warn
        self._sandbox = Sandbox(spec)
        self._threads = ThreadPoolExecutor(spec.concurrency or min(usable_cpus(), _MAX_RUNS), "code-reward")

    async def start(self) -> None:
        if self._row and (tests := _tests_of(self._row)):
            grade = await asyncio.wrap_future(self._threads.submit(self._grade, "pass", tests))
            if grade.error:
                raise Misuse(f"cannot score {self._row.where}: {grade.error}.")
            if grade.score:
                self._warn(f"gives 1 to a program that does nothing, on {self._row.where}. Check that row's tests.")

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Grade]:
        if (tests := _tests_of(row)) is None:
            return [Grade() for _ in samples]
        runs = (self._threads.submit(self._grade, last_code_block(sample.text), tests) for sample in samples)
        return await asyncio.gather(*map(asyncio.wrap_future, runs))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._sandbox.close()
        self._threads.shutdown()

    def _grade(self, code: str | None, tests: CodeTests) -> Grade:
        if code is None:
            return Grade(0.0)
        try:
            passes = tests.script is None or self._passes(code, tests.script)
            return Grade(float(passes and all(self._prints(code, *case) for case in tests.cases)))
        except (SandboxError, _CannotPass) as error:
            return Grade(error=str(error))

    def _passes(self, code: str, script: str) -> bool:
        secret = secrets.token_hex()
        ran = self._sandbox.run(_HARNESS, json.dumps({"code": code, "tests": script, "secret": secret}))
        if ran.stdout.startswith(f"{secret} "):
            raise _CannotPass(
                f"its tests import `{ran.stdout.split()[-1]}`, which the sandbox lacks. "
                "Install it in the image or the virtual environment, not with spec.packages"
            )
        return ran.succeeded and secret in ran.stdout

    def _prints(self, code: str, stdin: str, expected: str) -> bool:
        if len(expected.encode(errors="replace")) > self._spec.output_bytes:
            raise _CannotPass("an expected output is longer than a run may print. Raise outputKilobytes")
        ran = self._sandbox.run(code, stdin)
        return ran.succeeded and _lines(ran.stdout) == _lines(expected)


def _tests_of(row: Row) -> CodeTests | None:
    try:
        return code_tests(row.columns)
    except BadRow as problem:
        raise Misuse(f"{row.where}: {problem}") from None


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]
