"""The kinds of object that RLJob deals with, and where the API server keeps them."""

from typing import Any, NamedTuple
from urllib.parse import quote

from rljob_api.spec.job import API_VERSION, PLURAL
from rljob_operator.kube.errors import ApiError

Object = dict[str, Any]


class Kind(NamedTuple):
    api_version: str
    plural: str

    def path(self, namespace: str | None, *names: str) -> str:
        """Each name is one segment, whatever it holds: the client would put it into the URL as it is."""
        parts = [*(("namespaces", namespace) if namespace else ()), self.plural, *names]
        if unusable := [part for part in parts if part in ("", ".", "..") or "/" in part]:
            raise ApiError(400, f"`{unusable[0]}` cannot be the name of anything in Kubernetes.")
        return "/".join([version_path(self.api_version), *(quote(part, safe="") for part in parts)])

    @classmethod
    def of(cls, body: Object) -> "Kind":
        kind = body["kind"].lower()
        return cls(body["apiVersion"], f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s")


def version_path(api_version: str) -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{quote(api_version)}"


JOBS = Kind(API_VERSION, PLURAL)
PODS = Kind("v1", "pods")
CLAIMS = Kind("v1", "persistentvolumeclaims")
CONFIG_MAPS = Kind("v1", "configmaps")
EVENTS = Kind("v1", "events")
NAMESPACES = Kind("v1", "namespaces")
SERVICES = Kind("v1", "services")
SECRETS = Kind("v1", "secrets")
LEASES = Kind("coordination.k8s.io/v1", "leases")
