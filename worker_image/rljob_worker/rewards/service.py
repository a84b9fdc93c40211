"""The `http` reward: posts a prompt's completions to a service."""

import asyncio
import base64
import json
import os
import random
from collections.abc import Sequence
from typing import Any

import aiohttp

from rljob_api.spec.rewards import RewardSpec
from rljob_worker.core.pictures import header_of
from rljob_worker.core.records import Image, Row, Sample
from rljob_worker.data.values import with_images
from rljob_worker.rewards.grade import Grade, Misuse, grades_of
from rljob_worker.rewards.pool import CONCURRENT_REQUESTS
from rljob_worker.runtime.outages import may_pass

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.5, 60.0
_MAX_REPLY_BYTES = 16 << 20
# What these say holds for every request. Redirects are not followed, since they would take the data elsewhere.
_FIXES = {
    **dict.fromkeys((301, 302, 303, 307, 308, 404, 405), "Check its url."),
    **dict.fromkeys((401, 403), "Check the token in the variable that tokenEnv names."),
}


class _TryAgain(Exception):
    def __init__(self, cause: str, after: str = "") -> None:
        super().__init__(cause)
        self.seconds = float(after) if after.isdecimal() else 0.0


def _as_url(image: Image) -> str:
    return f"data:{header_of(image).get_format_mimetype()};base64,{base64.b64encode(image.data).decode()}"


class RewardService:
    def __init__(self, spec: RewardSpec) -> None:
        self._spec = spec
        self._turns = asyncio.Semaphore(spec.concurrency or CONCURRENT_REQUESTS)

    async def start(self) -> dict[str, str]:
        """Gives the requests' headers."""
        name = self._spec.token_env
        if name is None:
            return {}
        token = os.environ.get(name, "").strip()
        if not token or not token.isprintable():
            raise Misuse("tokenEnv names a variable that holds no token. Set it from a Secret, with env or envFrom.")
        return {"Authorization": f"Bearer {token}"}

    async def score(self, row: Row, samples: Sequence[Sample]) -> list[Grade]:
        texts = [sample.text for sample in samples]
        body = {"prompt": row.prompt, "completions": texts, "answer": row.answer, "columns": row.columns}
        if row.images:
            body["images"] = list(map(_as_url, row.images))
            body["columns"] = with_images(row.columns, range(len(row.images)))
        if episodes := [sample.episode for sample in samples if sample.episode]:
            body["messages"] = [episode.prompt + episode.unmarked for episode in episodes]
        attempt = 0
        while True:
            try:
                async with self._turns:
                    return await self._post(body, len(samples))
            except _TryAgain as failure:
                if attempt == self._spec.retries:
                    return [Grade(error=f"{failure} (attempt {attempt + 1} of {attempt + 1})")] * len(samples)
                pause = max(failure.seconds, _FIRST_PAUSE_SECONDS * 2**attempt * random.uniform(1, 1.5))
                await asyncio.sleep(min(pause, _MAX_PAUSE_SECONDS))
                attempt += 1

    def close(self) -> None:
        """No connection outlives its request."""

    async def _post(self, body: dict[str, Any], count: int) -> list[Grade]:
        url, timeout = self._spec.url or "", aiohttp.ClientTimeout(total=self._spec.timeout)
        try:
            async with aiohttp.request(
                "POST", url, json=body, headers=await self.start(), timeout=timeout, allow_redirects=False
            ) as response:
                content = bytearray()
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > _MAX_REPLY_BYTES:
                        raise Misuse(f"answered with more than {_MAX_REPLY_BYTES >> 20} MiB. Send only the rewards.")
        except ValueError:
            raise Misuse("its url is not a valid address, or holds a password beside tokenEnv.") from None
        except TimeoutError:
            raise _TryAgain(f"it timed out after {self._spec.timeout:g} s (timeoutSeconds)") from None
        except aiohttp.ClientError as error:
            raise _TryAgain(f"cannot reach it: {getattr(error, 'strerror', None) or type(error).__name__}") from None
        answer = f"it answered {response.status} {content[:200].decode(errors='replace')!r}"
        if response.status in _FIXES:
            raise Misuse(f"{answer}. {_FIXES[response.status]}")
        if may_pass(response.status):
            raise _TryAgain(answer, response.headers.get("Retry-After", ""))
        if response.status != 200:
            return [Grade(error=answer)] * count
        try:
            reply = json.loads(content)
        except (ValueError, RecursionError):
            raise Misuse(f'{answer}. It must answer with JSON such as {{"rewards": [1.0, 0.0]}}.') from None
        return grades_of(reply.get("rewards", reply) if isinstance(reply, dict) else reply, count)
