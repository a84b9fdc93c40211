"""The built-in generator behind the server: a process for each device, so that probes never wait for torch."""

import asyncio
import itertools
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

from rljob_worker.generation.backend import BackendConfig, BackendFailed
from rljob_worker.generation.base import Completion, Request
from rljob_worker.runtime.channel import Channel, Link
from rljob_worker.runtime.machine import die_with_parent


class BuiltinBackend:
    """It forks, so it is made before any thread or event loop. A ticket pairs each command with its answer."""

    def __init__(self, config: BackendConfig, scratch: str) -> None:
        self._on_progress = config.on_progress
        self.warnings: tuple[str, ...] = ()
        self.prefilled_tokens: int | None = 0
        self._tickets = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._listener: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        context = multiprocessing.get_context("fork")
        ours, theirs = Link.pair()
        store = Path(tempfile.mkdtemp(dir=scratch)) / "store"
        self._ranks = [
            context.Process(target=_run_rank, args=(config, rank, store, theirs, os.getpid()), daemon=True)
            for rank in range(config.generation.devices_each)
        ]
        for process in self._ranks:
            process.start()
        theirs.close()
        self._channel = Channel(ours)

    async def load(self, folder: Path, step: int) -> None:
        await self._ask("load", folder, step)

    async def generate(self, requests: list[Request]) -> list[Completion]:
        completions: list[Completion] = await self._ask("submit", requests)
        return completions

    async def interrupt(self) -> None:
        await self._ask("interrupt")

    def check(self) -> None:
        if self._failure:
            raise self._failure
        for rank, process in enumerate(self._ranks):
            if process.exitcode is not None:
                raise BackendFailed(f"the generator's rank {rank} ended with exit code {process.exitcode}.")

    async def close(self) -> None:
        for process in self._ranks:
            process.kill()
            process.join()
        if self._listener:
            await self._listener
        self._channel.close()

    async def _ask(self, command: str, *arguments: object) -> Any:
        self.check()
        self._listener = self._listener or asyncio.create_task(self._listen())
        ticket = next(self._tickets)
        self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._channel.send((command, ticket, *arguments))
        try:
            return await self._answers[ticket]
        except asyncio.CancelledError:
            self._channel.send(("cancel", ticket))
            raise
        finally:
            del self._answers[ticket]

    async def _listen(self) -> None:
        try:
            while not isinstance(message := await self._channel.receive(), Exception):
                self._on_progress()
                if isinstance(message, str):
                    self.warnings += (message,)
                    continue
                self.prefilled_tokens, answers = message
                for ticket, answer in answers.items():
                    if ticket in self._answers and not self._answers[ticket].done():
                        self._answers[ticket].set_result(answer)
            self._failure = message
        except EOFError:
            self._failure = BackendFailed("the generator's process was killed, perhaps for lack of memory.")
        for future in self._answers.values():
            if not future.done():
                future.set_exception(self._failure)


def _run_rank(config: BackendConfig, rank: int, store: Path, link: Link, server: int) -> None:
    die_with_parent(server)
    from rljob_worker.generation.builtin_rank import run_rank

    run_rank(config, rank, store, link)
