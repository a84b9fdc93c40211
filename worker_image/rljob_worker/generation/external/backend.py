"""Drives vLLM or SGLang. Each sample is a stream, so that it can be cut off at any token and keep what it has."""

import asyncio
import json
import resource
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from rljob_worker.core.records import derive_seed
from rljob_worker.generation.backend import BackendConfig, BackendFailed, InvalidRequest
from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.external.dialect import Dialect, Post
from rljob_worker.generation.external.process import ServerProcess
from rljob_worker.generation.external.sglang import Sglang
from rljob_worker.generation.external.vllm import Vllm
from rljob_worker.generation.limits import ModelLimits
from rljob_worker.generation.stopping import stops

_DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}
_MAX_STREAMS = 1024
_MAX_EVENT_BYTES = 1 << 24  # the first may repeat the prompt


class ExternalBackend:
    _session: aiohttp.ClientSession
    _limits: ModelLimits
    warnings: tuple[str, ...] = ()
    prefilled_tokens: int | None = None

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._name = config.generation.backend
        self._dialect = _DIALECTS[self._name]
        self._process: ServerProcess | None = None
        self._tokenizer: Any = None
        self._step = 0
        self._asleep = False
        self._streams: set[asyncio.Task[None]] = set()

    async def load(self, folder: Path, step: int) -> None:
        if self._process is None:
            await self._start(folder)
        else:
            await self._post_all(self._dialect.reload(folder, self._asleep))
        self._step, self._asleep = step, False

    async def sleep(self) -> None:
        """Gives the devices' memory to the trainer until the next `load`."""
        await self._post_all(self._dialect.sleep())
        self._asleep = True

    async def generate(self, requests: list[Request]) -> list[Completion]:
        completions = [Completion() for _ in requests]
        streams = [asyncio.create_task(self._complete(*pair)) for pair in zip(requests, completions, strict=True)]
        self._streams.update(streams)
        try:
            await asyncio.wait(streams, return_when=asyncio.FIRST_EXCEPTION)
            if errors := [error for s in streams if s.done() and not s.cancelled() and (error := s.exception())]:
                raise errors[0]
            return completions
        finally:
            self._streams.difference_update(streams)
            for stream in streams:
                stream.cancel()

    async def interrupt(self) -> None:
        streams = list(self._streams)
        for stream in streams:
            stream.cancel()  # closing its connection aborts it in the server
        await asyncio.gather(*streams, return_exceptions=True)

    def check(self) -> None:
        if self._process:
            self._process.check()

    async def close(self) -> None:
        if self._process:
            self._process.kill()
            await self._session.close()

    async def _start(self, folder: Path) -> None:
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket for each stream
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        key = secrets.token_hex(16)
        self._limits = ModelLimits.read(folder)
        self._process = ServerProcess(self._config, self._dialect.launch(self._config, folder, port, key), key)
        self._session = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {key}"},
            connector=aiohttp.TCPConnector(limit=_MAX_STREAMS, force_close=True),
            timeout=aiohttp.ClientTimeout(),  # a hang is noticed by the lack of progress
            read_bufsize=_MAX_EVENT_BYTES,
        )
        if self._config.spec.sampling.stop:
            self._tokenizer = await asyncio.to_thread(self._load_tokenizer, folder)
        while not await self._is_ready():
            self._process.check()
            self._process.note_descendants()
            await asyncio.sleep(0.5)

    def _load_tokenizer(self, folder: Path) -> Any:
        from rljob_worker.modeling.loading import load_tokenizer  # brings torch with it

        return load_tokenizer(folder, self._config.spec.models.actor.trust_remote_code)

    async def _is_ready(self) -> bool:
        with suppress(aiohttp.ClientError):
            async with self._session.get(self._dialect.ready_route) as response:
                return response.ok
        return False

    async def _complete(self, request: Request, completion: Completion) -> None:
        if request.sampling.stop and self._tokenizer is None:
            raise InvalidRequest("it has stop strings, and the job's spec.sampling.stop has none.")
        # The server may end a stream for reasons of its own. It is ours to say when a sample is complete.
        while completion.finish == "interrupted":
            before = len(completion.token_ids)
            await self._stream(request, completion)
            if len(completion.token_ids) == before:
                raise BackendFailed(f"{self._name} ended a request without a token.")

    async def _stream(self, request: Request, completion: Completion) -> None:
        tokens, room = [*request.prompt, *request.generated, *completion.token_ids], self._limits.room(request)
        # With its first seed again, a resumed sample would reuse the random numbers of its first tokens.
        seed = derive_seed(request.seed, len(tokens))
        post = self._dialect.generate(tokens, room - len(completion.token_ids), seed, request.sampling)
        async with self._post(post, on_bad_request=InvalidRequest) as response:
            async for line in response.content:
                for token, logprob in self._tokens_of(line):
                    self._config.on_progress()
                    tokens.append(token)
                    completion.token_ids.append(token)
                    completion.logprobs.append(logprob)
                    completion.versions.append(self._step)
                    if stops(tokens, len(request.prompt), request.sampling, self._tokenizer):
                        completion.finish = "stop"
                        return
                    if len(completion.token_ids) == room:
                        completion.finish = "length"
                        return

    def _tokens_of(self, line: bytes) -> list[tuple[int, float]]:
        if not line.startswith(b"data: {"):
            return []
        event = json.loads(line.removeprefix(b"data: "))
        if error := event.get("error"):
            at_fault = InvalidRequest if isinstance(error, dict) and error.get("code") == 400 else BackendFailed
            raise at_fault(f"{self._name} answered: {str(error)[:500]}")
        return self._dialect.tokens_of(event)

    async def _post_all(self, posts: list[Post]) -> None:
        for post in posts:
            async with self._post(post, on_bad_request=BackendFailed) as response:
                answer = await response.json() if response.content_type == "application/json" else None
            if isinstance(answer, dict) and answer.get("success") is False:
                raise BackendFailed(f"{self._name} could not do {post.route}: {answer}")

    @asynccontextmanager
    async def _post(self, post: Post, on_bad_request: type[Exception]) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.post(post.route, json=post.body) as response:
                if not response.ok:
                    kind = on_bad_request if response.status == 400 else BackendFailed
                    text = (await response.text())[:500]
                    raise kind(f"{self._name} answered {response.status} to {post.route}: {text}")
                yield response
        except aiohttp.ClientError as error:
            self.check()
            raise BackendFailed(f"lost the connection to {self._name}: {error!r}") from error
