"""Lets one of a job's processes use an object that lives in another. What cannot be copied stays, behind a stand-in."""

import inspect
import operator
import os
import pickle
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial, partialmethod
from multiprocessing.connection import wait
from typing import Any

from rljob_worker.runtime.channel import Link


class Lender:
    """`run` calls a function, and awaits what it returns if that can be."""

    def __init__(self, address: str, root: Callable[[], object], run: Callable[[Callable[[], Any]], Any]) -> None:
        self._address, self._root, self._run = address, root, run
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._lent: list[object] = []

    def serve_until_readable(self, other: Link) -> None:
        while self._listener in wait([self._listener, other.fileno()]):
            with closing(Link(self._listener.accept()[0])) as link, suppress(EOFError, ConnectionError):
                link.send(self._answer(*link.receive()))

    def close(self) -> None:
        self._listener.close()
        with suppress(FileNotFoundError):
            os.unlink(self._address)

    def _answer(self, number: int | None, request: bytes) -> tuple[bool, int, bytes]:
        """Whether it raised, the value's number, and a copy if there can be one."""
        value, raised, copy = self._root() if number is None else self._lent[number], False, b""
        try:
            function, arguments, keywords = pickle.loads(request)
            value = (
                self._run(partial(function, value)) if function is _same else function(value, *arguments, **keywords)
            )
        except Exception as error:
            value, raised = error, True
        self._lent.append(value)
        with suppress(Exception):  # pickling raises whatever it likes
            copy = b"" if inspect.ismethod(value) else pickle.dumps(value)
        return raised, len(self._lent) - 1, copy


def _same(value: object) -> object:
    return value


def _ask(remote: "Remote", function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    address, number = object.__getattribute__(remote, "place")
    end = socket.socket(socket.AF_UNIX)
    with closing(Link(end)) as link:
        end.connect(address)
        link.send((number, pickle.dumps((function, arguments, keywords))))
        raised, number, copy = link.receive()
    try:
        value = pickle.loads(copy)
    except Exception:  # there is none, or its class cannot be imported here
        value = RuntimeError(str(Remote(address, number))) if raised else Remote(address, number)
    if raised:
        raise value
    return value


class Remote:
    """With no `number`, the lender's root."""

    def __init__(self, address: str, number: int | None = None) -> None:
        object.__setattr__(self, "place", (address, number))

    def __getattribute__(self, name: str) -> Any:
        value = _ask(self, getattr, name)
        return Remote if name == "__class__" and type(value) is Remote else value

    def __await__(self) -> Any:
        yield from ()
        return _ask(self, _same)

    def __iter__(self) -> Any:
        items = _ask(self, list)
        return (items[index] for index in range(len(items)))

    __setattr__ = partialmethod(_ask, setattr)  # type: ignore[misc]
    __call__ = partialmethod(_ask, operator.call)
    __getitem__ = partialmethod(_ask, operator.getitem)
    __contains__ = partialmethod(_ask, operator.contains)
    __len__ = partialmethod(_ask, len)
    __bool__ = partialmethod(_ask, bool)
    __str__ = partialmethod(_ask, str)
    __repr__ = partialmethod(_ask, repr)
