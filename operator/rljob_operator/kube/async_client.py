"""The Kubernetes API as plain dicts, over the official client's connection and credentials.

Its typed models would drop template fields that are newer than they are, and cost more time than the requests.
"""

import json
import os
import urllib.request
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
from kubernetes.aio import client, config

from rljob_api.spec.job import API_VERSION, PLURAL

Object = dict[str, Any]

PAGE_SIZE = 250
_TIMEOUT_SECONDS = 30
# More only add TLS handshakes, which are what a busy API server can least afford.
_CONNECTIONS = 24
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_OWN_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class Kind(NamedTuple):
    api_version: str
    plural: str

    def path(self, namespace: str | None, name: str = "") -> str:
        root = f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"
        return "/".join(filter(None, (root, namespace and f"namespaces/{namespace}", self.plural, name)))

    @classmethod
    def of(cls, body: Object) -> "Kind":
        kind = body["kind"].lower()
        return cls(body["apiVersion"], f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s")


JOBS = Kind(API_VERSION, PLURAL)
PODS = Kind("v1", "pods")
CLAIMS = Kind("v1", "persistentvolumeclaims")
CONFIG_MAPS = Kind("v1", "configmaps")
EVENTS = Kind("v1", "events")
SERVICES = Kind("v1", "services")
SECRETS = Kind("v1", "secrets")
LEASES = Kind("coordination.k8s.io/v1", "leases")


class ApiError(Exception):
    """`code` is the HTTP status, or 0 when the API server did not answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


async def load_credentials() -> client.Configuration:
    configuration = client.Configuration()
    configuration.connection_pool_maxsize = _CONNECTIONS
    # Trusting the environment costs every request a thread and a search for .netrc, so it is only for a proxy.
    configuration.client_session_kwargs = {"trust_env": bool(urllib.request.getproxies().keys() & {"http", "https"})}
    if os.environ.get("KUBERNETES_SERVICE_HOST") and not os.environ.get("KUBECONFIG"):
        config.load_incluster_config(configuration)
    else:
        await config.load_kube_config(client_configuration=configuration)
    return configuration


class Api:
    def __init__(self, connection: client.ApiClient) -> None:
        self._connection = connection

    async def request(
        self, method: str, path: str, body: Object | None = None, *, accept: str = "application/json", **query: Any
    ) -> Object:
        patch_type = "application/apply-patch+yaml" if "fieldManager" in query else "application/merge-patch+json"
        content_type = patch_type if method == "PATCH" else "application/json"
        _, url, headers, _, _ = await self._connection.param_serialize(
            method,
            path,
            query_params=[(name, value) for name, value in query.items() if value],
            header_params={"Accept": accept, "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        try:
            response = await self._connection.call_api(method, url, headers, body, _request_timeout=timeout)
            content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"the API server did not answer: {str(error) or type(error).__name__}") from None
        if response.status >= 300:
            raise ApiError(response.status, _message_of(content))
        answer: Object = json.loads(content)
        return answer

    async def get(self, kind: Kind, namespace: str, name: str, accept: str = "application/json") -> Object | None:
        try:
            return await self.request("GET", kind.path(namespace, name), accept=accept)
        except ApiError as error:
            if error.code != 404:
                raise
        return None

    async def exists(self, kind: Kind, namespace: str, name: str) -> bool:
        return await self.get(kind, namespace, name, accept=_OWN_METADATA_ONLY) is not None

    async def each(
        self, kind: Kind, namespace: str | None, *, metadata_only: bool = False, **selectors: str
    ) -> AsyncIterator[Object]:
        """Lists what is stored now, never what a cache remembers."""
        query: dict[str, Any] = {"limit": PAGE_SIZE, **selectors}
        query |= {"accept": _METADATA_ONLY} if metadata_only else {}
        while True:
            page = await self.request("GET", kind.path(namespace), **query)
            for item in page["items"] or ():
                yield item
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def create(self, body: Object) -> Object | None:
        """None if the name is taken. A misspelt field is refused, not dropped."""
        path = Kind.of(body).path(body["metadata"]["namespace"])
        try:
            return await self.request("POST", path, body, fieldValidation="Strict")
        except ApiError as error:
            if error.code != 409 or "already exists" not in str(error):
                raise
        return None

    async def apply(self, body: Object) -> None:
        path = Kind.of(body).path(body["metadata"]["namespace"], body["metadata"]["name"])
        await self.request("PATCH", path, body, fieldManager="rljob-operator", force="true")

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str = "", **options: Any) -> Object | None:
        """With `uid`, a later object of the same name is left alone. None if it is gone already."""
        options |= {"propagationPolicy": "Background", "preconditions": {"uid": uid} if uid else None}
        try:
            return await self.request("DELETE", kind.path(namespace, name), options)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
        return None


def _message_of(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content[:500].decode(errors="replace")
