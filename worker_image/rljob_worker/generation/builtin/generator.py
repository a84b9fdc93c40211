"""The Generator interface over a Decoder."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torch import Tensor

from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.builtin.decoder import Decoder

_T = TypeVar("_T")


class BuiltinGenerator:
    """Decodes while any request waits.

    `threaded` keeps the event loop responsive, as a server needs. A trainer does without, because a second thread
    brings a second OpenMP pool that slows the first.
    """

    def __init__(self, decoder: Decoder, threaded: bool = False, on_step: Callable[[], None] = lambda: None) -> None:
        self._decoder, self._on_step = decoder, on_step
        self._thread = ThreadPoolExecutor(1, "decoder") if threaded else None
        self._tickets = itertools.count()
        self._replies: dict[int, asyncio.Future[list[Completion]]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, requests: list[Request]) -> list[Completion]:
        ticket = next(self._tickets)
        reply = self._replies[ticket] = asyncio.get_running_loop().create_future()
        try:
            await self._call(self._decoder.submit, ticket, requests)
            if self._driver is None or self._driver.done():
                self._driver = asyncio.create_task(self._drive())
            return await reply
        except asyncio.CancelledError:
            await self._call(self._decoder.cancel, ticket)
            raise
        finally:
            self._replies.pop(ticket, None)

    async def interrupt(self) -> None:
        """Every waiting call returns what it has so far."""
        self._answer(await self._call(self._decoder.interrupt))

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        await self._call(self._decoder.load_weights, weights, version)

    async def _drive(self) -> None:
        try:
            while self._replies:
                self._answer(await self._call(self._decoder.step))
                self._on_step()
                await asyncio.sleep(0)
        except Exception as error:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(error)
            await self._call(self._decoder.interrupt)

    def _answer(self, finished: dict[int, list[Completion]]) -> None:
        for ticket, completions in finished.items():
            reply = self._replies.pop(ticket, None)
            if reply is not None and not reply.done():
                reply.set_result(completions)

    async def _call(self, method: Callable[..., _T], *args: Any) -> _T:
        if self._thread is None:
            return method(*args)
        return await asyncio.get_running_loop().run_in_executor(self._thread, method, *args)
