"""Finding generation servers and calling one."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import aiohttp

from rljob_api.errors import UserError
from rljob_api.protocol import Message
from rljob_worker.generation.messages import STATE_ROUTE, Reply, ServerState, from_body, to_body

_Answer = TypeVar("_Answer", bound=Message)


class ServerFailed(Exception):
    """A call that may well work on another server."""


class WeightsDamaged(ServerFailed):
    """What it pulled, or made of that, is not what the trainer said."""


class ServerSilent(ServerFailed):
    """It is not there, or not any more, or it hangs."""


class ServerAbsent(ServerSilent):
    """It was gone before the call, so the call is not what harmed it."""


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def resolve(names: Sequence[str]) -> set[str]:
    """Every address behind each `host:port`. A headless Service with no pods has no name at all."""

    async def addresses(name: str) -> list[str]:
        host, _, port = name.rpartition(":")
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except OSError:
            return []
        # A pod with an address of each family would count twice.
        return [join_address(str(entry[4][0]), port) for entry in found if entry[0] == found[0][0]]

    return {address for found in await asyncio.gather(*map(addresses, names)) for address in found}


class RemoteServer:
    """The session's timeouts are every call's deadline: a server that is working on one sends heartbeats."""

    def __init__(self, address: str, session: aiohttp.ClientSession) -> None:
        self.address = address
        self.state = ServerState()
        self.load = 0  # samples assigned to it
        self.newest_kept = -1  # the age rank of the newest group whose tokens it keeps
        self._session = session

    async def probe(self) -> ServerState:
        return await self._request("GET", STATE_ROUTE, None, ServerState.model_validate_json)

    async def call(self, route: str, message: Message) -> Reply:
        reply = await self._request("POST", route, to_body(message), partial(from_body, Reply))
        if reply.invalid:
            raise UserError(f"a generation server cannot run a request: {reply.error}", "InvalidRequest")
        if reply.error:
            raise (WeightsDamaged if reply.damaged else ServerFailed)(
                f"generation server {self.address}: {reply.error}"
            )
        return reply

    async def _request(self, method: str, route: str, body: bytes | None, read: Callable[[bytes], _Answer]) -> _Answer:
        try:
            async with self._session.request(method, f"http://{self.address}{route}", data=body) as response:
                answer = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            silent = ServerAbsent if isinstance(error, aiohttp.ClientConnectorError) else ServerSilent
            raise silent(f"generation server {self.address} does not answer: {error!r}") from error
        try:
            if response.ok:
                return read(answer)
        except ValueError:
            pass
        raise ServerFailed(f"generation server {self.address} answered {response.status}: {answer[:200]!r}")
