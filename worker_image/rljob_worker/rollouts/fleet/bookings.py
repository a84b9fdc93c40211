"""How the processes that run episodes ask the fleet's one dispatcher for a server. No token passes this way."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rljob_worker.rollouts.fleet.dispatch import Dispatcher
from rljob_worker.rollouts.fleet.members import Members
from rljob_worker.runtime.channel import Channel
from rljob_worker.weights.staging import Version


@dataclass(frozen=True)
class Turn:
    age_rank: int  # lower ones go first; each group has its own
    oldest: Version  # the weights that it may sample from


@dataclass(frozen=True)
class _Asked:
    number: int
    turn: Turn
    samples: int
    keep: bool


@dataclass
class Booked:
    """It goes back when the call is over. With a `fault`, the server gets no new work."""

    number: int
    address: str
    version: Version
    fault: str | None = None


class Bookings:
    """An episode process's side."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._numbers = channel, itertools.count()
        self._waiting: dict[int, asyncio.Future[Booked]] = {}

    async def run(self) -> None:
        while True:
            booked = await self._channel.receive()
            if (waiting := self._waiting.pop(booked.number)).cancelled():
                self._channel.send(booked)
            else:
                waiting.set_result(booked)

    @asynccontextmanager
    async def server_for(self, turn: Turn, samples: int, keep: bool) -> AsyncIterator[Booked]:
        number = next(self._numbers)
        waiting = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._channel.send(_Asked(number, turn, samples, keep))
        try:
            yield await waiting
        finally:
            # Also if the caller was cancelled between the answer and its waking up.
            if waiting.done() and not waiting.cancelled():
                self._channel.send(waiting.result())


async def answer_bookings(channel: Channel, dispatcher: Dispatcher, members: Members) -> None:
    """The dispatcher's side."""
    returns: dict[int, asyncio.Future[Booked]] = {}

    async def hold(asked: _Asked) -> None:
        turn = asked.turn
        async with dispatcher.server_for(turn.age_rank, asked.samples, turn.oldest, asked.keep) as (server, version):
            returns[asked.number] = asyncio.get_running_loop().create_future()
            channel.send(Booked(asked.number, server.address, version))
            if fault := (await returns[asked.number]).fault:
                members.drop(server, fault)

    async with asyncio.TaskGroup() as tasks:
        while True:
            message = await channel.receive()
            if isinstance(message, Booked):
                returns.pop(message.number).set_result(message)
            else:
                tasks.create_task(hold(message))
