"""Keeps track of which servers there are, and brings each of them to the newest weights."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import aiohttp

from rljob_worker.generation.messages import FETCH_ROUTE, SERVE_ROUTE, Fetch, Serve
from rljob_worker.rollouts.fleet.remote import RemoteServer, ServerFailed, ServerSilent, WeightsDamaged, resolve
from rljob_worker.weights.release import Parcel
from rljob_worker.weights.release import Release as Release

_log = logging.getLogger(__name__)

PROBE_SECONDS = 1.0
# A holder sends this many copies of a parcel at once. The trainer sends no more in all, unless transfers fail.
FAN_OUT = 2
# A parcel that comes damaged this often from the trainer or its storage was not damaged on the way.
_TRIES = 2


class _Signal:
    """Wakes all that are waiting now."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self) -> None:
        await self._event.wait()


class Members:
    """`trainer` is where this process serves weights, or None if they go through the job's storage."""

    def __init__(
        self, names: Sequence[str], trainer: str | None, session: aiohttp.ClientSession, warn: Callable[[str], None]
    ) -> None:
        self.release: Release | None = None
        self._names = names
        self._trainer = trainer
        self._session = session
        self._warn = warn
        self._servers: set[RemoteServer] = set()
        self._uploads: Counter[tuple[str | None, str]] = Counter()  # by source and parcel
        self._damage: Counter[str] = Counter()  # by parcel
        self._failed_fetch: set[str] = set()
        self._change, self._new_release = _Signal(), _Signal()
        self._choosing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by kind: no patch waits for a whole

    def publish(self, release: Release) -> None:
        self.release = release
        self._new_release.send()
        self.changed()

    def started(self) -> list[RemoteServer]:
        """Those that are at most a weight update away from taking work. A new one's start may take minutes."""
        return [server for server in self._servers if server.state.serving]

    @property
    def damaged_parcels(self) -> int:
        """When this rises, the trainer must publish a whole version."""
        return sum(count >= _TRIES for count in self._damage.values())

    def __contains__(self, server: RemoteServer) -> bool:
        return server in self._servers

    def drop(self, server: RemoteServer, cause: object) -> None:
        """It gets no new work. If it still answers, the next round of discovery takes it on again."""
        if server in self._servers:
            _log.info("Generation server %s is out: %s", server.address, cause)
            self._servers.remove(server)
            self.changed()

    def changed(self) -> None:
        self._change.send()

    async def next_change(self) -> None:
        await self._change.wait()

    async def run(self) -> None:
        attended: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                attended = {address: task for address, task in attended.items() if not task.done()}
                for address in await resolve(self._names) - attended.keys():
                    attended[address] = tasks.create_task(self._attend(RemoteServer(address, self._session)))
                await asyncio.sleep(PROBE_SECONDS)

    async def _attend(self, server: RemoteServer) -> None:
        try:
            server.state = await server.probe()
            self._servers.add(server)
            self.changed()
            while server in self._servers and not server.state.leaving:
                for warning in server.state.warnings:
                    self._warn(f"On a generation server: {warning}")
                release, state = self.release, server.state
                if release and state.serving != release.version and release.way_from(state.fetched) is not None:
                    await self._update(server, release)
                    self.changed()
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_SECONDS):
                        await self._new_release.wait()
                server.state = await server.probe()
            self.drop(server, "it is leaving")
        except ServerFailed as error:
            if not isinstance(error, ServerSilent):
                self._warn(str(error))
            self.drop(server, error)

    async def _update(self, server: RemoteServer, release: Release) -> None:
        """It may return before the server is there, to be called again."""
        way = release.way_from(server.state.fetched) or []
        for parcel in way:
            if parcel.name not in server.state.parcels and not await self._fetch(server, parcel):
                return
        keep = [parcel.name for parcel in (release.whole, *release.patches[-1:]) if parcel]
        try:
            server.state = (await server.call(SERVE_ROUTE, Serve(version=release.version, way=way, keep=keep))).state
        except WeightsDamaged:
            if way[0].kind == "whole":  # so the server's own copy was not at fault
                self._damage[way[0].name] += 1
            raise

    async def _fetch(self, server: RemoteServer, parcel: Parcel) -> bool:
        async with self._choosing[parcel.kind]:  # one waits at a time, so that a large fleet does not all wake at once
            while self._is_offered(parcel) and not (free := self._free_sources(server, parcel)):
                await self.next_change()
        if not self._is_offered(parcel):
            return False
        source = min(free, key=lambda address: self._uploads[address, parcel.name])
        self._uploads[source, parcel.name] += 1
        try:
            server.state = (await server.call(FETCH_ROUTE, Fetch(parcel=parcel, source=source))).state
        except ServerFailed as error:
            if isinstance(error, ServerSilent):
                raise
            if self._is_offered(parcel):  # or else its source has moved on and deleted it
                self._failed_fetch.add(server.address)
                if source == self._trainer:
                    self._damage[parcel.name] += isinstance(error, WeightsDamaged)
                    raise
            _log.info("%s", error)
            server.state = await server.probe()
            return False
        finally:
            self._uploads -= Counter([(source, parcel.name)])
            self.changed()
        self._failed_fetch.discard(server.address)
        return True

    def _is_offered(self, parcel: Parcel) -> bool:
        return bool(self.release and parcel in self.release.parcels)

    def _free_sources(self, server: RemoteServer, parcel: Parcel) -> list[str | None]:
        """The copies multiply with each round of transfers, as every server that has one passes it on."""
        if self._trainer is None:
            return [None]
        holders: list[str | None] = [peer.address for peer in self._servers if parcel.name in peer.state.parcels]
        if server.address in self._failed_fetch:
            holders = []  # its last source may be at fault, or out of its reach
        if self._uploads[self._trainer, parcel.name] + len(holders) < FAN_OUT:
            holders.append(self._trainer)
        return [address for address in holders if self._uploads[address, parcel.name] < FAN_OUT]
