"""Plain JSON requests to the Kubernetes API. The official client supplies the credentials and the connections."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import quote, urlencode

import urllib3
import yaml
from kubernetes import client, config

from rljob_api.errors import UserError
from rljob_api.spec.job import API_VERSION, PLURAL

MERGE_PATCH = "application/merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

_TIMEOUT_SECONDS = 60
_CONNECT_SECONDS = 10
_CONNECTIONS = 32
_POD_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class ApiError(UserError):
    """A request that was refused, with its HTTP status. 503 also stands for one that got no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def path(plural: str, namespace: str | None = None, *names: str, api_version: str | None = None) -> str:
    """Of RLJobs or a core resource, unless `api_version` is given. Each name is one segment, whatever it holds."""
    api_version = api_version or (API_VERSION if plural == PLURAL else "v1")
    parts = [*(("namespaces", namespace) if namespace else ()), plural, *names]
    if unusable := [part for part in parts if part in ("", ".", "..") or "/" in part]:
        raise ApiError(400, f"`{unusable[0]}` cannot be the name of anything in Kubernetes.")
    return "/".join([_root(api_version), *(quote(part, safe="") for part in parts)])


def _root(api_version: str) -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{quote(api_version)}"


@dataclass(frozen=True)
class Kube:
    configuration: Any
    pool: urllib3.PoolManager
    namespace: str = "default"  # the context's
    context: str = ""
    token: str | None = None  # in place of the configuration's credentials

    @classmethod
    def from_kubeconfig(cls, context: str | None = None, kubeconfig: str | None = None) -> Self:
        """As kubectl does: the file given, KUBECONFIG, ~/.kube/config, or else the pod's service account."""
        configuration = client.Configuration()
        files = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        found = any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep))
        if not found and not (kubeconfig or context) and os.path.exists(_POD_NAMESPACE_FILE):
            config.load_incluster_config(configuration)
            with open(_POD_NAMESPACE_FILE) as file:
                return cls._connected(configuration, namespace=file.read().strip())
        if not found:
            raise UserError(f"There is no kubeconfig at {files}. Set KUBECONFIG, or train here with `rljob run`.")
        try:
            merged = config.kube_config.KubeConfigMerger(files).config
            loader = config.kube_config.KubeConfigLoader(merged, active_context=context, config_base_path=None)
            loader.load_and_set(configuration)
            chosen = loader.current_context
            namespace = chosen["context"].get("namespace") or "default"
            return cls._connected(configuration, namespace=namespace, context=chosen["name"])
        except (config.ConfigException, yaml.YAMLError, OSError, TypeError, AttributeError) as error:
            wanted = f"the context `{context}`" if context else "a current context"
            message = f"{files} does not give {wanted}: {error}. Check it with `kubectl config get-contexts`."
            raise UserError(message) from None

    @classmethod
    def without_credentials(cls, server: str, ca_file: str) -> Self:
        configuration = client.Configuration(host=server)
        configuration.ssl_ca_cert, configuration.proxy = ca_file, None
        return cls._connected(configuration)

    @classmethod
    def _connected(cls, configuration: Any, **fields: str) -> Self:
        configuration.connection_pool_maxsize = _CONNECTIONS
        return cls(configuration, client.ApiClient(configuration).rest_client.pool_manager, **fields)

    def as_viewer(self, token: str) -> Self:
        return replace(self, token=token)

    def authorization(self) -> dict[str, str]:
        if self.token:
            return {"authorization": f"Bearer {self.token}"}
        return {setting["key"]: setting["value"] for setting in self.configuration.auth_settings().values()}

    def get(self, path: str, **query: Any) -> Any:
        return self.request("GET", path, query=query)

    def resources(self, api_version: str) -> list[dict[str, Any]]:
        """The `name`, `kind` and `namespaced` of each kind of object in an API version."""
        return [each for each in self.get(_root(api_version))["resources"] if "/" not in each["name"]]

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        query: Mapping[str, Any] | None = None,
        content_type: str = "application/json",
        accept: str = "application/json",
    ) -> Any:
        headers = {"Content-Type": content_type, "Accept": accept, "Accept-Encoding": "gzip"}
        encoded = None if body is None else json.dumps(body).encode()
        return json.loads(b"".join(self._exchange(method, path, query or {}, headers, encoded, _TIMEOUT_SECONDS)))

    def stream(self, path: str, patience: float | None = _TIMEOUT_SECONDS, **query: Any) -> Iterator[bytes]:
        """A reply's bytes as they come. `patience` is how long it may be silent."""
        return self._exchange("GET", path, query, {}, None, patience)

    def _exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        headers: dict[str, str],
        body: bytes | None,
        patience: float | None,
    ) -> Iterator[bytes]:
        host = self.configuration.host
        given = urlencode({key: value for key, value in query.items() if value is not None})
        try:
            with self.pool.request(
                method,
                f"{host}{path}?{given}",
                body=body,
                headers=headers | self.authorization(),
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=patience),
                retries=False,
                preload_content=False,
            ) as response:
                if response.status >= 300:
                    raise _refusal(response.status, path, response.read())
                yield from response.stream(decode_content=True)
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__ or error
            raise ApiError(503, f"The Kubernetes API server at {host} cannot be reached: {cause}") from None


def _refusal(status: int, path: str, body: bytes) -> ApiError:
    if status == 401:
        return ApiError(401, "Kubernetes does not accept these credentials. They may have expired: sign in again.")
    try:
        reply = json.loads(body)
        message, named = str(reply["message"]), bool(reply.get("details"))
    except (ValueError, KeyError, TypeError):
        message, named = f"Kubernetes answered {status}: {body[:200].decode(errors='replace')}", False
    if status == 404 and not named and path.startswith(f"/apis/{API_VERSION}"):
        # Not a 404, which callers take to mean that one job is missing.
        return ApiError(424, "This cluster does not know RLJobs. Install the chart: helm install rljob charts/rljob")
    return ApiError(status, message)
