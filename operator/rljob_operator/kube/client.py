"""The official client's blocking flavour, for the command line and the dashboard."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import urllib3
import yaml
from kubernetes import client, config, dynamic, watch

from rljob_api.errors import UserError
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import JOBS, Object, version_path
from rljob_operator.kube.plain import WHOLE, plain_options

_TIMEOUT_SECONDS = 60
_CONNECT_SECONDS = 10
_CONNECTIONS = 32
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True)
class Kube:
    official: dynamic.DynamicClient
    namespace: str = "default"  # the context's
    context: str = ""
    token: str | None = None  # a viewer's, for a client without credentials

    @classmethod
    def from_kubeconfig(cls, context: str | None = None, kubeconfig: str | None = None) -> Self:
        """As kubectl does: the file given, KUBECONFIG, ~/.kube/config, or else the pod's service account."""
        configuration = client.Configuration()
        files = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        found = any(os.path.exists(os.path.expanduser(file)) for file in files.split(os.pathsep))
        if not found and not (kubeconfig or context) and _POD_NAMESPACE_FILE.exists():
            config.load_incluster_config(configuration)
            return cls._connected(configuration, namespace=_POD_NAMESPACE_FILE.read_text().strip())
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
    def _connected(cls, configuration: client.Configuration, **fields: str) -> Self:
        configuration.connection_pool_maxsize, configuration.retries = _CONNECTIONS, False
        # Discovery would need credentials at once, and trusts a file in the temporary folder that all users share.
        return cls(dynamic.DynamicClient(client.ApiClient(configuration), discoverer=lambda *_: None), **fields)

    def as_viewer(self, token: str) -> Self:
        return replace(self, token=token)

    def request(self, method: str, path: str, body: Object | None = None, *, accept: str = WHOLE, **query: Any) -> Any:
        options = self._options(method, query, {"Accept": accept, "Accept-Encoding": "gzip"})
        with self._explained(path):
            return self.official.request(method, path, body, **options)

    def get(self, path: str, **query: Any) -> Any:
        return self.request("GET", path, **query)

    @contextmanager
    def reading(self, path: str, **query: Any) -> Iterator[urllib3.BaseHTTPResponse]:
        """A reply that is read as it comes. One that `follow`s may be silent for any time."""
        options = self._options("GET", query, {}, None if query.get("follow") else _TIMEOUT_SECONDS)
        with self._explained(path), self.official.request("GET", path, serialize=False, **options) as reply:
            yield reply

    def watch(self, path: str, seconds: int, **query: Any) -> Iterator[Object]:
        """Events, for so long. Raises ApiError 410 if the `resourceVersion` is too old to go on from."""
        request = partial(self.official.request, "GET", path, serialize=False, **self._options("GET", query, {}))
        with self._explained(path):
            yield from filter(None, watch.Watch().stream(request, timeout_seconds=seconds))

    def _options(
        self, method: str, query: Object, headers: dict[str, str], patience: float | None = _TIMEOUT_SECONDS
    ) -> dict[str, Any]:
        headers |= {"authorization": f"Bearer {self.token}"} if self.token else {}
        return plain_options(method, query, headers) | {"_request_timeout": (_CONNECT_SECONDS, patience)}

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        host = self.official.configuration.host
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            raise ApiError.unanswered(host, error.__cause__ or error) from None
        except client.ApiException as error:
            if not error.status:  # the TLS handshake failed
                raise ApiError.unanswered(host, " ".join(error.reason.split())) from None
            raise _with_advice(ApiError.refused(error), path) from None


def _with_advice(error: ApiError, path: str) -> ApiError:
    if error.status == 401:
        return ApiError(401, "Kubernetes does not accept these credentials. They may have expired: sign in again.")
    if error.status == 404 and not error.names_object and path.startswith(version_path(JOBS.api_version)):
        # Not a 404, which callers take to mean that one job is missing.
        return ApiError(424, "This cluster does not know RLJobs. Install the chart: helm install rljob charts/rljob")
    return error
