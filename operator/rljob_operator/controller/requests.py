"""Requests that are made for a job."""

import asyncio
import re
from collections.abc import Awaitable, Iterable

from rljob_operator.jobs.job import Blocked
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import CLAIMS, CONFIG_MAPS, PODS, SERVICES, Kind, Object

_READABLE = (CLAIMS, CONFIG_MAPS, PODS, SERVICES)
_NAME_RESOURCES = (
    "The chart's worker.deriveResources gives requests only, and its worker.resourcesPerDevice gives limits too. "
    "A job can also name them in its pod templates."
)
_RAISE_LIMIT = (
    "That limit is the default of the namespace's LimitRange. Raise it, or set limits in the chart's "
    "worker.resourcesPerDevice or the job's pod templates."
)


async def create(api: AsyncKube, body: Object) -> Object | None:
    """Like AsyncKube.create, but a refusal is told in the words of a job's status."""
    kind, namespace, name = Kind.of(body), body["metadata"]["namespace"], body["metadata"]["name"]
    try:
        return await api.create(body)
    except ApiError as error:
        message = f"{body['kind']} {name} was refused: {error}"
        if kind == PODS and _exceeds_a_default_limit(body, error):
            raise Blocked("LimitTooLow", f"{message}. {_RAISE_LIMIT}") from None
        if error.status in (400, 413, 422):
            raise Blocked(f"Invalid{body['kind']}", message, fatal=True) from None
        if error.status not in (403, 404):
            raise
        if kind == PODS and "quota: " in str(error) and "must specify" in str(error):
            raise Blocked("ResourcesRequired", f"{message}. {_NAME_RESOURCES}") from None
        over_quota = "quota: " in str(error)
    # A quota is checked before the name is, so it may be full of this very object.
    if over_quota and kind in _READABLE and await api.get(kind, namespace, name):
        return None
    raise Blocked("QuotaExceeded" if over_quota else f"{body['kind']}Refused", message)


def _exceeds_a_default_limit(pod: Object, error: ApiError) -> bool:
    found = re.search(r"containers\[(\d+)\]\.resources\.requests: [^\]]*? equal to (\S+) limit", str(error))
    if not found or int(found[1]) >= len(containers := pod["spec"]["containers"]):
        return False
    return found[2] not in containers[int(found[1])].get("resources", {}).get("limits", ())


async def patch(api: AsyncKube, body: Object, changes: Object) -> Object:
    """Changes the stored object of this one's name. Raises Blocked if that is refused."""
    namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
    try:
        return await api.request("PATCH", Kind.of(body).path(namespace, name), changes)
    except ApiError as error:
        if error.status not in (400, 403, 422):
            raise
        message = f"{body['kind']} {name} was changed, and cannot be set right: {error}. Delete it."
        raise Blocked(f"{body['kind']}Refused", message) from None


async def together(requests: Iterable[Awaitable[object]]) -> None:
    """Raises the first error only when all have ended, so that none is under way during the job's next look."""
    for result in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
