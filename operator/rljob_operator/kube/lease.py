"""Leader election under a Lease.

The official client's raises on a refused connection, has no deadline for a renewal and never hands the Lease over.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, NoReturn

from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import LEASES, Object

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, api: AsyncKube, namespace: str, name: str, identity: str, seconds: int) -> None:
        self._api, self._namespace, self._name, self._identity, self._seconds = api, namespace, name, identity, seconds
        self._seen: Object | None = None
        self._seen_at = 0.0  # on our own clock, since another machine's may be off

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
        """Runs `lead` whenever we hold the Lease, and cancels it well before another replica may take over."""
        while True:
            while (renewed := await self._claim(time.monotonic() + self._seconds / 3)) is None:
                await asyncio.sleep(self._seconds / 7)
            log.info("Leading as %s.", self._identity)
            async with asyncio.TaskGroup() as group:
                leading = group.create_task(lead())
                await self._hold(renewed)
                leading.cancel()
            log.warning("Could not renew the Lease. Standing by.")

    async def release(self) -> None:
        """Lets another replica take over at once."""
        if self._seen and self._seen["spec"].get("holderIdentity") == self._identity:
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(self._seconds / 3):
                    await self._write({**self._seen["spec"], "holderIdentity": ""})

    async def _hold(self, renewed: float) -> None:
        while (deadline := renewed + self._seconds * 2 / 3) > time.monotonic():
            await asyncio.sleep(min(self._seconds / 7, deadline - time.monotonic()))
            renewed = await self._claim(deadline) or renewed

    async def _claim(self, deadline: float) -> float | None:
        """When the claim was made, if it succeeded."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(deadline - started):
                return started if await self._try_claim() else None
        except (ApiError, TimeoutError) as error:
            log.warning("Cannot reach the Lease: %s", str(error) or "no answer in time")
            return None

    async def _try_claim(self) -> bool:
        current = await self._api.get(LEASES, self._namespace, self._name)
        if current != self._seen:
            self._seen, self._seen_at = current, time.monotonic()
        spec = current["spec"] if current else {}
        holder, now = spec.get("holderIdentity"), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if holder != self._identity:
            if holder and time.monotonic() < self._seen_at + spec.get("leaseDurationSeconds", self._seconds):
                return False
            transitions = spec.get("leaseTransitions", -1) + 1
            spec = {"holderIdentity": self._identity, "acquireTime": now, "leaseTransitions": transitions}
        return await self._write({**spec, "renewTime": now, "leaseDurationSeconds": self._seconds})

    async def _write(self, spec: Object) -> bool:
        metadata = self._seen["metadata"] if self._seen else {"namespace": self._namespace, "name": self._name}
        body = {"apiVersion": LEASES.api_version, "kind": "Lease", "metadata": metadata, "spec": spec}
        path = LEASES.path(self._namespace, self._name)
        self._seen = await (self._api.request("PUT", path, body) if self._seen else self._api.create(body))
        self._seen_at = time.monotonic()
        return self._seen is not None
