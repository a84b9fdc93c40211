"""Posts JSON to a service that the manifest names, and tries again while its failures may pass. No torch here."""

import asyncio
import json
import os
import random
from dataclasses import dataclass
from typing import Any

import aiohttp

from rljob_api.spec.endpoint import EndpointSpec
from rljob_worker.runtime.outages import Misconfigured, may_pass

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.5, 60.0
_MAX_REPLY_BYTES = 16 << 20
# What these say holds for every request. Redirects are not followed, since they would take the data elsewhere.
_FIXES = {
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405), "Check its url."),
    **dict.fromkeys((401, 403), "Check the token in the variable that tokenEnv names."),
}


class Rejected(Exception):
    """This request cannot succeed, though others may."""


class Unavailable(Exception):
    def __init__(self, cause: str, after: str = "") -> None:
        super().__init__(cause)
        self.seconds = float(after) if after.isdecimal() else 0.0


@dataclass(frozen=True)
class Reply:
    value: Any  # None if it is not JSON
    told: str  # its start, for a message


class Endpoint:
    """No connection outlives its request."""

    def __init__(self, spec: EndpointSpec, route: str, timeout: float, concurrency: int) -> None:
        self._spec, self._timeout, self._turns = spec, timeout, asyncio.Semaphore(concurrency)
        base, mark, query = f"{spec.url}".partition("?")
        self._url = (base.rstrip("/").removesuffix(route) + route if route else base) + mark + query

    def token(self) -> str | None:
        if self._spec.token_env is None:
            return None
        token = os.environ.get(self._spec.token_env, "").strip()
        if not token or not token.isprintable():
            problem = "tokenEnv names a variable that holds no token"
            raise Misconfigured(f"{problem}. Set it from a Secret, with env or envFrom.")
        return token

    async def post(self, body: dict[str, Any]) -> Reply:
        attempt = 0
        while True:
            try:
                async with self._turns:
                    return await self._post(body)
            except Unavailable as failure:
                if attempt == self._spec.retries:
                    raise Unavailable(f"{failure} (attempt {attempt + 1} of {attempt + 1})") from None
                pause = max(failure.seconds, _FIRST_PAUSE_SECONDS * 2**attempt * random.uniform(1, 1.5))
                await asyncio.sleep(min(pause, _MAX_PAUSE_SECONDS))
                attempt += 1

    async def _post(self, body: dict[str, Any]) -> Reply:
        token, timeout = self.token(), aiohttp.ClientTimeout(total=self._timeout)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            async with aiohttp.request(
                "POST", self._url, json=body, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > _MAX_REPLY_BYTES:
                        raise Misconfigured(f"answered with more than {_MAX_REPLY_BYTES >> 20} MiB. Send less.")
        except ValueError:
            raise Misconfigured("its url is not a valid address, or holds a password beside tokenEnv.") from None
        except TimeoutError:
            raise Unavailable(f"it timed out after {self._timeout:g} s (timeoutSeconds)") from None
        except aiohttp.ClientError as error:
            raise Unavailable(f"cannot reach it: {getattr(error, 'strerror', None) or type(error).__name__}") from None
        shown = content.replace(token.encode(), b"***") if token else content  # a refusal may quote it
        told = f"it answered {response.status} {shown[:200].decode(errors='replace')!r}"
        if response.status in _FIXES:
            fix = "Check its url and its model." if response.status == 404 and self._spec.model else None
            raise Misconfigured(f"{told}. {fix or _FIXES[response.status]}")
        if may_pass(response.status):
            raise Unavailable(told, response.headers.get("Retry-After", ""))
        if response.status != 200:
            raise Rejected(told)
        try:
            return Reply(json.loads(content), told)
        except (ValueError, RecursionError):
            return Reply(None, told)
