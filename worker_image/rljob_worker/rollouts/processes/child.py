"""What the children have in common: their start, their reports and their end."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_worker.runtime.channel import Channel, Link
from rljob_worker.runtime.logs import Redactor, set_up_logging

_log = logging.getLogger(__name__)

_STATUS_SECONDS = 0.5


@dataclass(frozen=True)
class Setup:
    """The first message."""

    serve: Callable[[Any, "Parent", list[Channel]], Awaitable[None]]  # given this, and the links to its siblings
    assignment: Assignment
    spec: RLJobSpec


@dataclass(frozen=True)
class Status:
    numbers: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


class Parent(Channel):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._numbers: Callable[[], dict[str, int]] = dict

    def warn(self, text: str) -> None:
        self.send(Status(self._numbers(), (text,)))

    async def report(self, numbers: Callable[[], dict[str, int]]) -> None:
        """Also a sign of life."""
        self._numbers = numbers
        while True:
            self.send(Status(numbers()))
            await asyncio.sleep(_STATUS_SECONDS)


def main() -> None:
    # It ends when the trainer hangs up. After a stop request the trainer still has a checkpoint to write.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    for descriptor in (descriptors := list(map(int, sys.argv[1:]))):
        os.set_inheritable(descriptor, False)
    parent, *siblings = (Link(socket.socket(fileno=descriptor)) for descriptor in descriptors)
    asyncio.run(_run(Parent(parent), list(map(Channel, siblings))))


async def _run(parent: Parent, siblings: list[Channel]) -> None:
    try:
        setup = await parent.receive()
        set_up_logging(setup.assignment.job_name, "rollouts", Redactor(setup.spec))
        await setup.serve(setup, parent, siblings)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, UserError):
            parent.send(error)
        elif not isinstance(error, EOFError):
            _log.error("unexpected error", exc_info=error)
            parent.send(RuntimeError(f"rollouts failed: {error!r}"))
    # A sibling that saw this one end would end too, and the trainer might hear of that before it hears of the cause.
    with suppress(EOFError):
        while True:
            await parent.receive()
    parent.close()
