"""The official client's asyncio flavour, for the operator."""

import os
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Self

import aiohttp
from kubernetes.aio import client, config, dynamic, watch

from rljob_api.errors import UserError
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import Kind, Object
from rljob_operator.kube.plain import METADATA_OF_ONE, WHOLE, plain_options

PAGE_SIZE = 250
_TIMEOUT_SECONDS = 30
_CONNECT_SECONDS = 10
# A watch's event is one line, which must fit twice this. JSON can take six times the 1.5 MiB that etcd stores.
_BUFFER_BYTES = 5 << 20


class _PlainClient(client.ApiClient):
    def sanitize_for_serialization(self, body: Any) -> Any:
        """Ours are plain already, and copying them took a fourteenth of the time to start a job."""
        return body


class AsyncKube:
    def __init__(self, connection: client.ApiClient) -> None:
        self._official = dynamic.DynamicClient(connection)  # never awaited, which would start its discovery

    @classmethod
    @asynccontextmanager
    async def connect(cls, connections: int = 0, kubeconfig: str | None = None) -> AsyncIterator[Self]:
        """With at most so many connections, or any number. A pod's token is read again as it rotates."""
        configuration = client.Configuration()
        configuration.connection_pool_maxsize = connections
        # Trusting the environment costs every request a thread and a search for .netrc, so it is only for a proxy.
        proxied = bool(urllib.request.getproxies().keys() & {"http", "https"})
        configuration.client_session_kwargs = {"trust_env": proxied, "read_bufsize": _BUFFER_BYTES}
        try:
            if os.environ.get("KUBERNETES_SERVICE_HOST") and not (kubeconfig or os.environ.get("KUBECONFIG")):
                config.load_incluster_config(configuration)
            else:
                await config.load_kube_config(kubeconfig, client_configuration=configuration)
        except config.ConfigException as error:
            raise UserError(str(error)) from None
        async with _PlainClient(configuration) as connection:
            yield cls(connection)

    async def request(
        self, method: str, path: str, body: Object | None = None, *, accept: str = WHOLE, **query: Any
    ) -> Object:
        options = plain_options(method, query, {"Accept": accept})
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        with self._explained():
            return await self._official.request(method, path, body, _request_timeout=timeout, **options)

    async def watch(self, path: str, seconds: int, **query: Any) -> AsyncIterator[Object]:
        """Events, for so long. Raises ApiError 410 if the `resourceVersion` is too old to go on from."""
        request = partial(self._official.request, "GET", path, serialize=False, **plain_options("GET", query, {}))
        timeout = aiohttp.ClientTimeout(total=seconds + _TIMEOUT_SECONDS, connect=_CONNECT_SECONDS)
        with self._explained():
            async with watch.Watch().stream(request, timeout_seconds=seconds, _request_timeout=timeout) as events:
                async for event in events:
                    if isinstance(event, dict):  # a line that was cut off comes as text
                        yield event

    async def get(self, kind: Kind, namespace: str, name: str, accept: str = WHOLE) -> Object | None:
        try:
            return await self.request("GET", kind.path(namespace, name), accept=accept)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    async def exists(self, kind: Kind, namespace: str, name: str) -> bool:
        return await self.get(kind, namespace, name, accept=METADATA_OF_ONE) is not None

    async def pages(self, kind: Kind, namespace: str | None, **query: Any) -> AsyncIterator[Object]:
        """Lists what is stored now, never what a cache remembers."""
        while True:
            yield (page := await self.request("GET", kind.path(namespace), limit=PAGE_SIZE, **query))
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def each(self, kind: Kind, namespace: str | None, **query: Any) -> AsyncIterator[Object]:
        async for page in self.pages(kind, namespace, **query):
            for item in page["items"] or ():
                yield item

    async def create(self, body: Object) -> Object | None:
        """None if the name is taken. A misspelt field is refused, not dropped."""
        path = Kind.of(body).path(body["metadata"]["namespace"])
        try:
            return await self.request("POST", path, body, fieldValidation="Strict")
        except ApiError as error:
            if error.status != 409 or "already exists" not in str(error):
                raise
        return None

    async def apply(self, body: Object) -> None:
        path = Kind.of(body).path(body["metadata"]["namespace"], body["metadata"]["name"])
        await self.request("PATCH", path, body, fieldManager="rljob-operator", force=True)

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str = "", **options: Any) -> Object | None:
        """With `uid`, a later object of the same name is left alone. None if it is gone already."""
        options |= {"propagationPolicy": "Background", "preconditions": {"uid": uid} if uid else None}
        try:
            return await self.request("DELETE", kind.path(namespace, name), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        return None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except client.ApiException as error:
            raise ApiError.refused(error) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError.unanswered(self._official.configuration.host, error) from None
