"""Watches jobs and pods. A change only fills the cache and queues the job's key."""

import asyncio
import logging
from collections import Counter
from typing import NoReturn

from rljob_api.errors import UserError
from rljob_api.spec.job import GROUP, PLURAL
from rljob_operator.controller.cache import Cache
from rljob_operator.controller.controller import Controller
from rljob_operator.jobs.config import Config
from rljob_operator.jobs.names import JOB_LABEL, Key
from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.changes import changes
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import JOBS, PODS, Kind, Object, version_path
from rljob_operator.kube.plain import METADATA_OF_EACH

log = logging.getLogger(__name__)

_Stream = tuple[Kind, str | None]  # with its namespace, if the operator is confined to some
_SELECTORS = {JOBS: None, PODS: JOB_LABEL}


class Watcher:
    def __init__(self, api: AsyncKube, cache: Cache, config: Config, controller: Controller) -> None:
        self._api, self._cache, self._config, self._controller = api, cache, config, controller
        self._heard: Counter[_Stream] = Counter()
        scopes: list[str | None] = [*config.namespaces] or [None]
        self._streams = [(kind, scope) for kind in (JOBS, PODS) for scope in scopes]

    async def listen(self) -> None:
        """Runs until it is cancelled."""
        await asyncio.gather(*(self._listen(*stream) for stream in self._streams))

    async def audit(self) -> NoReturn:
        """Mends what the watches have missed, such as a deletion during a relist. Ends if one has gone deaf."""
        suspects: dict[_Stream, int] = {}  # each stream that missed something, with how much it had told by then
        while True:
            await asyncio.sleep(self._config.audit_seconds)
            try:
                heard = self._heard.copy()
                missed = [stream for stream in self._streams if await self._compare(*stream)]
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
        async for item in self._api.each(kind, namespace, accept=METADATA_OF_EACH, labelSelector=_SELECTORS[kind]):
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

    async def _listen(self, kind: Kind, namespace: str | None) -> None:
        async for body, deleted in changes(self._api, kind, namespace, _SELECTORS[kind]):
            self._heard[kind, namespace] += 1
            try:
                self._take(kind, body, deleted)
            except Exception:  # one object that cannot be read must not silence the others
                log.exception("Cannot read %s of the %s.", body["metadata"]["name"], kind.plural)

    def _take(self, kind: Kind, body: Object, deleted: bool) -> None:
        key = _key(kind, body)
        if deleted:
            self._cache.remove(key, body["metadata"]["uid"])
        elif not (self._cache.put_job(body) if kind == JOBS else self._cache.put_pod(key, body)):
            return
        self._controller.enqueue(key)


async def require_definition(api: AsyncKube) -> None:
    """An operator that cannot hear of jobs must not look ready."""
    try:
        await api.request("GET", version_path(JOBS.api_version))
    except ApiError as error:
        raise ApiError(404, f"the CRD {PLURAL}.{GROUP} is not installed") if error.status == 404 else error from None


def _key(kind: Kind, body: Object) -> Key:
    metadata = body["metadata"]
    return Key(metadata["namespace"], metadata["name"] if kind == JOBS else metadata["labels"].get(JOB_LABEL, ""))
