"""The dashboard's web server: the page's files, its routes, and who may call them."""

import asyncio
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic_core
from aiohttp import web
from aiohttp.typedefs import Handler

from rljob_operator.dashboard.routes import ROUTES, Call
from rljob_operator.jobs.cluster import ClusterSource
from rljob_operator.jobs.source import Source
from rljob_operator.kube.client import Kube
from rljob_operator.kube.errors import ApiError

_STATIC = Path(__file__).with_name("static")
_MAX_REQUEST_BYTES = 4096
_MAX_HEADER_BYTES = 32 << 10  # identity providers' tokens can be long
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_BEARER = re.compile(r"Bearer ([!-~]+)", re.IGNORECASE)
_HEADERS = {
    # Should a job's text ever reach the page as markup, it could still run nothing and send nothing.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}


def for_this_machine(source: Source) -> web.Application:
    """It acts with its owner's rights, so it answers only to the names of loopback. Bind it there too."""
    return _application(lambda request: source, _refuse_other_hosts)


def for_viewers(kube: Kube) -> web.Application:
    """`kube` has no credentials. Each request brings the viewer's."""

    def source_of(request: web.Request) -> Source:
        if not (bearer := _BEARER.fullmatch(request.headers.get("Authorization", ""))):
            raise ApiError(401, "Sign in with a Kubernetes token.")
        return ClusterSource(kube.as_viewer(bearer[1]))

    return _application(source_of)


def _application(source_of: Callable[[web.Request], Source], *guards: Any) -> web.Application:
    application = web.Application(
        middlewares=[_explain_refusals, *guards, _refuse_other_origins],
        client_max_size=_MAX_REQUEST_BYTES,
        handler_args={"max_field_size": _MAX_HEADER_BYTES},
    )
    for (method, route), answer in ROUTES.items():
        application.router.add_route(method, route, _handler(source_of, answer))
    application.router.add_get("/", _page)
    application.router.add_get("/healthz", _health)
    application.router.add_static("/static", _STATIC)
    application.on_response_prepare.append(_add_headers)
    return application


def _handler(source_of: Callable[[web.Request], Source], answer: Callable[[Call], Any]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        given = await _json_body(request) if request.method == "POST" else request.query
        call = Call(source_of(request), {**given, **request.match_info})
        body = await asyncio.to_thread(lambda: _encode(answer(call)))
        # The page polls. An answer that has not changed is not sent, parsed or drawn again.
        tag = {"ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"', "Cache-Control": "no-store"}
        if request.headers.get("If-None-Match") == tag["ETag"]:
            return web.Response(status=304, headers=tag)
        response = web.Response(body=body, content_type="application/json", headers=tag)
        response.enable_compression()
        return response

    return handle


def _encode(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="null")


async def _json_body(request: web.Request) -> dict[str, Any]:
    # Another site's page cannot send this type without asking first, and is never told that it may.
    if request.content_type != "application/json":
        raise ApiError(415, "Send application/json.")
    try:
        return dict(pydantic_core.from_json(await request.read()))
    except (TypeError, ValueError):
        raise ApiError(400, "The body must be a JSON object.") from None


async def _page(request: web.Request) -> web.StreamResponse:
    return web.FileResponse(_STATIC / "index.html")


async def _health(request: web.Request) -> web.StreamResponse:
    return web.Response(text="ok")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


@web.middleware
async def _explain_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return web.json_response({"error": str(error)}, status=error.status)


@web.middleware
async def _refuse_other_hosts(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A site whose name resolves to 127.0.0.1 would otherwise count as this page's own origin."""
    if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
        raise ApiError(403, "This dashboard answers only as localhost or 127.0.0.1.")
    return await handler(request)


@web.middleware
async def _refuse_other_origins(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Another site may link to the page, and that is all."""
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    # Behind a proxy, Host may not be the name in the address bar. The browser's own verdict holds there too.
    foreign = site not in ("same-origin", "none") if site else origin and origin.partition("://")[2] != request.host
    if foreign and (origin or request.path != "/"):
        raise ApiError(403, "Requests from other origins are refused.")
    return await handler(request)
