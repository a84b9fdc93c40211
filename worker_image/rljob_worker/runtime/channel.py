"""Messages between an event loop and a process of the same worker. They are pickled, so never from a network."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sender = ThreadPoolExecutor(1)

    def send(self, message: object) -> None:
        """In order and without waiting: the other side may be computing. If it has ended, `receive` says so."""
        self._sender.submit(self._connection.send, message)

    async def receive(self) -> Any:
        """Raises EOFError once the other side has ended."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._connection, readable.set)
        try:
            await readable.wait()
            return self._connection.recv()
        except ConnectionError:
            raise EOFError from None
        finally:
            loop.remove_reader(self._connection)

    def close(self) -> None:
        """Waits until all is sent."""
        self._sender.shutdown()
        self._connection.close()
