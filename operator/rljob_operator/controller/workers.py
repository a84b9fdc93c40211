"""Reads from a worker's HTTP routes. A worker runs its user's code, so its replies are capped in size and time."""

import asyncio

import aiohttp
from yarl import URL

from rljob_api.protocol import HTTP_PORT, MAX_REPLY_BYTES
from rljob_operator.jobs.pod import Pod
from rljob_operator.jobs.tokens import read_token

REPLY_SECONDS = 5


class WorkerError(OSError):
    """The worker gave no usable reply."""


def new_session() -> aiohttp.ClientSession:
    # With a limit on connections, workers that hang would hold up the others.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    headers, no_cookies = {"Accept-Encoding": "identity"}, aiohttp.DummyCookieJar()
    return aiohttp.ClientSession(connector=connector, headers=headers, cookie_jar=no_cookies, auto_decompress=False)


class WorkerClient:
    def __init__(self, session: aiohttp.ClientSession, key: bytes) -> None:
        self._session, self._key = session, key

    async def fetch(self, pod: Pod, route: str) -> bytes:
        url = f"{URL.build(scheme='http', host=pod.address, port=HTTP_PORT)}{route}"
        headers = {"Authorization": f"Bearer {read_token(self._key, pod.owner_uid)}"}
        content = bytearray()
        try:
            async with (
                asyncio.timeout(REPLY_SECONDS),
                self._session.get(url, headers=headers, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    raise WorkerError(f"{pod.name} answered with status {response.status}")
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise WorkerError(f"{pod.name} sent more than {MAX_REPLY_BYTES} bytes")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise WorkerError(f"{pod.name} did not answer: {str(error) or 'timed out'}") from None
        return bytes(content)
