"""Every route but health needs the job's token. No torch here."""

import hmac
import os
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rljob_api import protocol

READ_ROUTES = (protocol.REPORT_ROUTE, protocol.HISTORY_ROUTE, protocol.SAMPLES_ROUTE, protocol.METRICS_ROUTE)


def token_middleware(read_routes: Collection[str] = READ_ROUTES) -> Middleware:
    """Checks against the tokens in the environment. With none there, it refuses everything."""
    token, read_token = (os.environ.get(name, "") for name in (protocol.TOKEN_VARIABLE, protocol.READ_TOKEN_VARIABLE))

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        reads = request.method in ("GET", "HEAD")
        if (reads and request.path == protocol.HEALTH_ROUTE) or _carries(request, token):
            return await handler(request)
        if not _carries(request, read_token):
            raise web.HTTPUnauthorized(text="This route needs the job's token.", headers={"WWW-Authenticate": "Bearer"})
        if not (reads and request.path in read_routes):
            raise web.HTTPForbidden(text="The read-only token does not open this route.")
        return await handler(request)

    return check


def auth_headers() -> dict[str, str]:
    """For a worker's requests to the other workers of its job."""
    return {"Authorization": f"Bearer {os.environ.get(protocol.TOKEN_VARIABLE, '')}"}


def _carries(request: web.Request, token: str) -> bool:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    return bool(token) and hmac.compare_digest(given, f"Bearer {token}".encode())
