"""Which server a group's requests go to, and when: the oldest group first, to its own or the least loaded server."""

import asyncio
import heapq
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rljob_worker.rollouts.fleet.members import Members
from rljob_worker.rollouts.fleet.remote import RemoteServer
from rljob_worker.weights.staging import Version

# Past this many samples on every server, work stays here, where a server that joins later can get it.
MAX_LOAD = 512
# Nobody says when a group is over, so the servers of this many are remembered: those that asked last.
MAX_HOMES = 1 << 16


@dataclass(order=True)
class _Booking:
    age_rank: int
    samples: int = field(compare=False)
    oldest: Version = field(compare=False)
    keep: bool = field(compare=False)
    granted: asyncio.Future[tuple[RemoteServer, Version]] = field(compare=False)
    server: RemoteServer | None = field(default=None, compare=False)


class Dispatcher:
    """A group gets its server before that has the newest weights. Else the first to get them would get all work."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._unplaced: list[_Booking] = []  # a heap
        self._placed: list[tuple[_Booking, RemoteServer, Version]] = []  # until their server has that version
        self._homes: OrderedDict[int, str] = OrderedDict()  # by age rank, the address that keeps a group's tokens

    async def run(self) -> None:
        while True:
            self._place()
            self._grant()
            await self._members.next_change()

    @asynccontextmanager
    async def server_for(
        self, age_rank: int, samples: int, oldest: Version, keep: bool
    ) -> AsyncIterator[tuple[RemoteServer, Version]]:
        """An interrupted group keeps its rank: the trainer needs it before those that the update let in.

        A group waits until its `oldest` version is published, and those after it wait with it. Once it has asked
        a server to `keep` its tokens, it goes back to that one, whatever the load.
        """
        booking = _Booking(age_rank, samples, oldest, keep, asyncio.get_running_loop().create_future())
        heapq.heappush(self._unplaced, booking)
        self._members.changed()
        try:
            yield await booking.granted
        finally:
            if booking.server:
                booking.server.load -= samples
            self._members.changed()

    def _place(self) -> None:
        for booking, server, _ in self._placed:
            if server not in self._members:
                heapq.heappush(self._unplaced, booking)
        self._placed = [entry for entry in self._placed if entry[1] in self._members]
        servers, release = {server.address: server for server in self._members.started()}, self._members.release
        while self._unplaced and servers and release and self._unplaced[0].oldest <= release.version:
            if (home := self._homes.get(self._unplaced[0].age_rank)) and home in servers:
                server = servers[home]
            else:
                # Episodes that wait for their tools are no load, so servers that look alike take turns.
                server = min(servers.values(), key=lambda each: (each.load, each.newest_kept))
                if server.load >= MAX_LOAD:
                    return
            booking = heapq.heappop(self._unplaced)
            if not booking.granted.cancelled():
                booking.server = server
                server.load += booking.samples
                self._placed.append((booking, server, release.version))
                if booking.keep:
                    self._note_home(booking.age_rank, server)

    def _note_home(self, age_rank: int, server: RemoteServer) -> None:
        server.newest_kept = max(server.newest_kept, age_rank)
        self._homes[age_rank] = server.address
        self._homes.move_to_end(age_rank)
        if len(self._homes) > MAX_HOMES:
            self._homes.popitem(last=False)

    def _grant(self) -> None:
        waiting, self._placed = sorted(self._placed, key=lambda entry: entry[0]), []
        for booking, server, version in waiting:
            serving = server.state.serving
            if not serving or serving < version:
                self._placed.append((booking, server, version))
            elif not booking.granted.cancelled():
                booking.granted.set_result((server, version))
