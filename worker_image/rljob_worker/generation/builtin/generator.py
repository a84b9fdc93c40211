"""The Generator interface over a Decoder in this process."""

import asyncio
import itertools
from collections.abc import Callable

from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.builtin.decoder import Decoder
from rljob_worker.generation.builtin.lockstep import Leader


class BuiltinGenerator:
    """Decodes on the event loop while any request waits: a second thread would bring a second OpenMP pool."""

    def __init__(self, decoder: Decoder | Leader, on_step: Callable[[], None] = lambda: None) -> None:
        self._decoder, self._on_step = decoder, on_step
        self._tickets = itertools.count()
        self._replies: dict[int, asyncio.Future[list[Completion]]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def generate(self, requests: list[Request]) -> list[Completion]:
        ticket = next(self._tickets)
        self._decoder.submit(ticket, requests)
        reply = self._replies[ticket] = asyncio.get_running_loop().create_future()
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await reply
        except asyncio.CancelledError:
            self._decoder.cancel(ticket)
            raise
        finally:
            self._replies.pop(ticket, None)

    async def _drive(self) -> None:
        try:
            while self._replies:
                for ticket, completions in self._decoder.step().items():
                    if not (reply := self._replies.pop(ticket)).done():
                        reply.set_result(completions)
                self._on_step()
                await asyncio.sleep(0)
        except Exception as error:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(error)
            self._decoder.interrupt()
