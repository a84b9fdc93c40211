"""The `sandbox` tool."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rljob_api.spec.agent import ToolSpec
from rljob_worker.runtime.machine import usable_cpus
from rljob_worker.runtime.sandbox import Sandbox, SandboxError
from rljob_worker.tools.base import Broken
from rljob_worker.tools.messages import Offer, Result

_DESCRIPTION = "Runs a Python program and returns what it prints. It has no network, and keeps nothing between calls."
_CODE = {"type": "object", "properties": {"code": {"type": "string", "description": "The program."}}}
_SCHEMA = {"name": "python", "description": _DESCRIPTION, "parameters": _CODE | {"required": ["code"]}}


class Interpreter:
    """A run for each core, so that none times out for another's work."""

    def __init__(self, spec: ToolSpec) -> None:
        self.offer = Offer({"type": "function", "function": _SCHEMA}, spec.timeout, None)
        self._spec, self._sandbox, self._threads = spec, Sandbox(spec), ThreadPoolExecutor(usable_cpus())

    async def call(self, arguments: dict[str, Any]) -> Result:
        if arguments.keys() != {"code"} or not isinstance(arguments["code"], str):
            return Result.of_error("python takes one argument, `code`, which is text.")
        try:
            ran = await asyncio.wrap_future(self._threads.submit(self._sandbox.run, arguments["code"]))
        except SandboxError as error:
            raise Broken(str(error)) from None
        endings = {
            "timeout": f"\nIt was stopped after {self._spec.timeout:g} s.",
            "output": f"\nIt was stopped after {self._spec.output_kilobytes} KB of output.",
            "signal": f"\nIt was ended by signal {-ran.exit_code}.",
        }
        return Result((ran.stdout + ran.stderr + endings.get(ran.ending, "")).strip("\n"), failed=not ran.succeeded)

    def close(self) -> None:
        self._sandbox.close()
        self._threads.shutdown(cancel_futures=True)
