"""kopf watches jobs and pods. Its handlers only fill the cache and queue the job's key."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn

import kopf

from rljob_api.errors import UserError
from rljob_api.spec.job import GROUP, PLURAL, VERSION
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.controller import Controller
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.names import JOB_LABEL, Key
from rljob_operator.kube.async_client import JOBS, PAGE_SIZE, PODS, Api, ApiError, Kind, Object, load_credentials

log = logging.getLogger(__name__)

_Stream = tuple[Kind, str | None]  # with its namespace, if the operator is confined to some


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf would copy every object at every event, for the edge-triggered handlers that we do not have."""

    def build(self, *, body: kopf.Body, extra_fields: Any = None) -> kopf.BodyEssence:
        return {}

    def fetch(self, *, body: kopf.Body) -> None:
        return None

    def store(self, *, body: kopf.Body, patch: kopf.Patch, essence: kopf.BodyEssence) -> None:
        return None


class _ForEver:
    """Delays between tries. With its own few, kopf would exit during an outage of the API server."""

    def __iter__(self) -> Any:
        yield from (0.5, 1, 2)
        while True:
            yield 5


class Watcher:
    def __init__(self, api: Api, cache: Cache, config: Config, controller: Controller) -> None:
        self._api, self._cache, self._config, self._controller = api, cache, config, controller
        self._heard: Counter[_Stream] = Counter()

    async def start(self) -> Collection[asyncio.Future[Any]]:
        """kopf's tasks. They never end, unless something is wrong."""
        registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
        settings.posting.enabled = False
        settings.scanning.disabled = True
        settings.persistence.diffbase_storage = _NoDiffs()
        settings.networking.error_backoffs = _ForEver()
        settings.networking.connect_timeout = 10
        settings.watching.chunk_size = PAGE_SIZE
        settings.watching.label_selectors["v1", "pods"] = JOB_LABEL
        kopf.on.login(registry=registry)(_login)
        kopf.on.event(GROUP, VERSION, PLURAL, registry=registry, id="job", param=JOBS)(self._on_event)
        kopf.on.event("v1", "pods", registry=registry, id="pod", param=PODS)(self._on_event)
        namespaces = self._config.namespaces
        return await kopf.spawn_tasks(
            registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
        )

    async def audit(self) -> NoReturn:
        """Mends what the watches have missed, such as a deletion during a relist. Ends if one has gone deaf."""
        scopes: list[str | None] = [*self._config.namespaces] or [None]
        streams = [(kind, scope) for kind in (JOBS, PODS) for scope in scopes]
        suspects: dict[_Stream, int] = {}  # each stream that missed something, with how much it had told by then
        while True:
            await asyncio.sleep(self._config.audit_seconds)
            try:
                heard = self._heard.copy()
                missed = [stream for stream in streams if await self._compare(*stream)]
            except ApiError as error:
                log.warning("Cannot check the cache: %s", error)
                suspects = {}
                continue
            for stream in missed:
                if suspects.get(stream) == self._heard[stream]:
                    raise UserError(f"The watch on {stream[0].plural} has gone silent. Exiting, to be started again.")
            suspects = {stream: heard[stream] for stream in missed} | {
                stream: count for stream, count in suspects.items() if count == self._heard[stream]
            }
            self._cache.forget_old_deletions()

    async def _compare(self, kind: Kind, namespace: str | None) -> bool:
        """Whether something is stored that the watch has not told of."""
        known = self._versions(kind, namespace)
        stored = {}
        selector = JOB_LABEL if kind == PODS else ""
        async for item in self._api.each(kind, namespace, metadata_only=True, labelSelector=selector):
            stored[_key(kind, item), item["metadata"]["uid"]] = int(item["metadata"]["resourceVersion"])
        # On a busy cluster, what is merely on its way arrives in this time.
        await asyncio.sleep(self._config.audit_seconds / 20)
        cached = self._versions(kind, namespace)
        behind = {key for (key, uid), version in stored.items() if cached.get((key, uid), 0) < version}
        gone = {key for key, _ in (known.keys() & cached.keys()) - stored.keys()}
        for key in behind | gone:
            await self._controller.refresh(key)
        return bool(behind)

    def _versions(self, kind: Kind, namespace: str | None) -> dict[tuple[Key, str], int]:
        jobs, pods = self._cache.jobs.values(), (pod for pods in self._cache.pods.values() for pod in pods.values())
        items = jobs if kind == JOBS else pods
        return {(item.key, item.uid): item.version for item in items if namespace in (None, item.key.namespace)}

    async def _on_event(self, *, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        body: Object = dict(event["object"])
        key = _key(param, body)
        self._heard[param, key.namespace if self._config.namespaces else None] += 1
        if event["type"] == "DELETED":
            self._cache.remove(key, body["metadata"]["uid"])
        elif not (self._cache.put_job(body) if param == JOBS else self._cache.put_pod(key, body)):
            return
        self._controller.enqueue(key)


async def require_definition(api: Api) -> None:
    """kopf looks for the resource once. Started together with its CRD, it would never hear of a job."""
    groups = (await api.request("GET", "/apis"))["groups"]
    served = any(group["name"] == GROUP for group in groups)
    if not served or not (await api.request("GET", f"/apis/{JOBS.api_version}"))["resources"]:
        raise ApiError(404, f"the CRD {PLURAL}.{GROUP} is not installed")


def _key(kind: Kind, body: Object) -> Key:
    metadata = body["metadata"]
    return Key(metadata["namespace"], metadata["name"] if kind == JOBS else metadata["labels"].get(JOB_LABEL, ""))


async def _login(**_: Any) -> kopf.ConnectionInfo:
    """The official client's credentials. kopf asks again only after a 401 or at their expiry."""
    credentials = await load_credentials()
    scheme, _space, token = (await credentials.get_api_key_with_prefix("BearerToken", "authorization") or "").partition(
        " "
    )
    # An API server that is starting answers 401 for a moment.
    await asyncio.sleep(0.2)
    return kopf.ConnectionInfo(
        server=credentials.host,
        ca_path=credentials.ssl_ca_cert,
        insecure=not credentials.verify_ssl,
        scheme=scheme or None,
        token=token.strip() or None,
        certificate_path=credentials.cert_file,
        private_key_path=credentials.key_file,
        expiration=datetime.now(UTC) + timedelta(minutes=45),
    )
