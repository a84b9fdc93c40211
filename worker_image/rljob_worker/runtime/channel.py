"""Messages between two processes of the same worker."""

import asyncio
import mmap
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Any, Self

from rljob_worker.runtime.frames import decode, encode

# A larger message gets pages of its own, which go back to the system with it even where malloc keeps what is freed.
_MAX_HEAP_BYTES = 1 << 20


class Link:
    """One end. Its calls wait. Any thread may send."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._sending = end, threading.Lock()

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def send(self, message: object) -> None:
        pieces = encode(message)
        with self._sending, self._socket.makefile("wb") as file:
            file.writelines(pieces)

    def receive(self) -> Any:
        """Raises EOFError once the other side has ended."""
        return decode(self._read)

    def has_message(self) -> bool:
        return bool(wait([self._socket], 0))

    def fileno(self) -> int:
        return self._socket.fileno()

    def hang_up(self) -> None:
        """The other side sees the end, and can still answer."""
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> memoryview:
        rest = content = memoryview(
            mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size > _MAX_HEAP_BYTES else bytearray(size)
        )
        try:
            while rest and (count := self._socket.recv_into(rest)):
                rest = rest[count:]
        except ConnectionError:
            raise EOFError from None
        if rest:
            raise EOFError
        return content


class Channel:
    """A link for an event loop."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._sender = ThreadPoolExecutor(1)

    def send(self, message: object) -> None:
        """In order and without waiting: the other side may be computing. If it has ended, `receive` says so."""
        self._sender.submit(self._link.send, message)

    async def receive(self) -> Any:
        """Raises EOFError once the other side has ended."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._link, readable.set)
        try:
            await readable.wait()
            return self._link.receive()
        finally:
            loop.remove_reader(self._link)

    def close(self) -> None:
        """Waits until all is sent."""
        self._sender.shutdown()
        self._link.close()
