"""Every change to the objects of one kind. The official watch ends at an outage or a 410, so this lists again."""

import asyncio
import logging
from collections.abc import AsyncIterator

from rljob_operator.kube.async_client import AsyncKube
from rljob_operator.kube.errors import ApiError
from rljob_operator.kube.kinds import Kind, Object

log = logging.getLogger(__name__)

_WATCH_SECONDS = 300
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.25, 5


async def changes(
    api: AsyncKube, kind: Kind, namespace: str | None, selector: str | None = None
) -> AsyncIterator[tuple[Object, bool]]:
    """Each object as it is now and at every change, for ever, and whether that was its deletion.

    After a break all are told again, but not those that were deleted during it.
    """
    path, version, pause = kind.path(namespace), None, _MIN_PAUSE_SECONDS
    while True:
        try:
            if version is None:
                async for page in api.pages(kind, namespace, labelSelector=selector):
                    version = page["metadata"]["resourceVersion"]
                    for item in page["items"] or ():
                        yield item, False
            query = {"labelSelector": selector, "resourceVersion": version, "allowWatchBookmarks": True}
            async for event in api.watch(path, _WATCH_SECONDS, **query):
                version, pause = event["object"]["metadata"]["resourceVersion"], _MIN_PAUSE_SECONDS
                if event["type"] != "BOOKMARK":
                    yield event["object"], event["type"] == "DELETED"
        except ApiError as error:
            version, pause = None, min(2 * pause, _MAX_PAUSE_SECONDS)
            if error.status != 410:
                log.warning("Cannot watch %s: %s. Trying again in %g s.", path, str(error).rstrip(". \n"), pause)
        await asyncio.sleep(pause)
