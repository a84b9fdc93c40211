"""Both ends of the HTTP between a job's workers: the token, the size limit and the deadline."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from rljob_worker.generation.messages import MAX_BODY_BYTES
from rljob_worker.runtime.auth import auth_headers, token_middleware

_MAX_SILENCE_SECONDS = 20.0
_LAST_REPLIES_SECONDS = 2.0


def client_session(timeout_seconds: float) -> aiohttp.ClientSession:
    """A call may take any time, but one whose connection carries nothing for a while is lost."""
    silence = min(timeout_seconds, _MAX_SILENCE_SECONDS)
    return aiohttp.ClientSession(
        headers=auth_headers(),
        # A kept connection that the other side has just closed would look like a dead server.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence),
    )


@asynccontextmanager
async def listening(routes: Iterable[web.RouteDef], host: str, port: int) -> AsyncIterator[None]:
    application = web.Application(middlewares=[token_middleware()], client_max_size=MAX_BODY_BYTES)
    application.add_routes(routes)
    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, shutdown_timeout=_LAST_REPLIES_SECONDS
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
        yield
    finally:
        await runner.cleanup()
