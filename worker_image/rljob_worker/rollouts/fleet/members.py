"""Keeps track of which servers there are, and brings each of them to the newest weights."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp

from rljob_worker.generation.messages import FETCH_ROUTE, SERVE_ROUTE, Fetch, Serve
from rljob_worker.rollouts.fleet.remote import RemoteServer, ServerFailed, ServerSilent, resolve
from rljob_worker.weights.inventory import Inventory
from rljob_worker.weights.staging import Version

_log = logging.getLogger(__name__)

PROBE_SECONDS = 1.0
# A holder sends this many copies at once. The trainer sends no more than this in all, unless transfers fail.
FAN_OUT = 2


@dataclass(frozen=True)
class Release:
    version: Version
    inventory: Inventory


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
        self._uploads: Counter[str | None] = Counter()
        self._failed_fetch: set[str] = set()
        self._change, self._new_release = _Signal(), _Signal()
        self._choosing = asyncio.Lock()

    def publish(self, release: Release) -> None:
        self.release = release
        self._new_release.send()
        self.changed()

    def started(self) -> list[RemoteServer]:
        """Those that are at most a weight update away from taking work. A new one's start may take minutes."""
        return [server for server in self._servers if server.state.serving]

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
                if self.release and server.state.serving != self.release.version:
                    await self._update(server)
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

    async def _update(self, server: RemoteServer) -> None:
        async with self._choosing:  # one waits at a time, so that a large fleet does not all wake at every change
            while not (chosen := self._choose_source(server)):
                await self.next_change()
        source, release = chosen
        self._uploads[source] += 1
        try:
            fetch = Fetch(version=release.version, inventory=release.inventory, source=source)
            server.state = (await server.call(FETCH_ROUTE, fetch)).state
            self._failed_fetch.discard(server.address)
        except ServerFailed:
            if release is not self.release:
                return  # its source has moved on and deleted that version
            self._failed_fetch.add(server.address)
            raise
        finally:
            self._uploads[source] -= 1
            self.changed()
        server.state = (await server.call(SERVE_ROUTE, Serve(version=release.version))).state

    def _choose_source(self, server: RemoteServer) -> tuple[str | None, Release] | None:
        """The copies multiply with each round of transfers, as every server that has one passes it on."""
        assert self.release
        if self._trainer is None:
            return None, self.release
        holders = [peer.address for peer in self._servers if peer.state.fetched == self.release.version]
        if server.address in self._failed_fetch:
            holders = []  # its last source may be at fault, or out of its reach
        if self._uploads[self._trainer] + len(holders) < FAN_OUT:
            holders.append(self._trainer)
        free = [address for address in holders if self._uploads[address] < FAN_OUT]
        return (min(free, key=self._uploads.__getitem__), self.release) if free else None
