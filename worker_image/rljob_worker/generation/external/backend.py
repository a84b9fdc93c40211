"""Drives vLLM or SGLang. Each sample is a stream, so that it can be cut off at any token and keep what it has."""

import asyncio
import json
import resource
import secrets
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp

from rljob_api.replay_fit import check_served_replay
from rljob_worker.generation.backend import BackendConfig, BackendFailed, InvalidRequest
from rljob_worker.generation.base import Completion, Request
from rljob_worker.generation.external.dialect import Dialect, Event, Post, Shown
from rljob_worker.generation.external.process import ServerProcess
from rljob_worker.generation.external.sample import Sample
from rljob_worker.generation.external.sglang import Sglang
from rljob_worker.generation.external.vllm import Vllm
from rljob_worker.generation.limits import ModelLimits
from rljob_worker.weights.files import CONFIG

_DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}
_MAX_STREAMS = 1024
_MAX_EVENT_BYTES = 1 << 28  # the last may hold every token's experts


class ExternalBackend:
    _session: aiohttp.ClientSession
    _limits: ModelLimits
    _folder: Path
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
        self._streams: dict[asyncio.Task[None], Sample] = {}
        self._slots = asyncio.Semaphore(_MAX_STREAMS)
        self._images: Any = None
        self._image_thread = ThreadPoolExecutor(1, "images")

    async def load(self, folder: Path, step: int) -> None:
        if self._process is None:
            await self._start(folder)
        else:
            await self._post_all(self._dialect.reload(folder, self._asleep))
        self._folder, self._step, self._asleep = folder, step, False

    async def sleep(self) -> None:
        """Gives the devices' memory to the trainer until the next `load`."""
        await self._post_all(self._dialect.sleep())
        self._asleep = True

    async def generate(self, requests: list[Request]) -> list[Completion]:
        samples = [Sample(self._name, request, self._limits, self._step, self._tokenizer) for request in requests]
        streams = {asyncio.create_task(self._complete(sample)): sample for sample in samples}
        self._streams.update(streams)
        try:
            await asyncio.wait(streams, return_when=asyncio.FIRST_EXCEPTION)
            if errors := [error for s in streams if s.done() and not s.cancelled() and (error := s.exception())]:
                raise errors[0]
            return [sample.completion for sample in samples]
        finally:
            for stream in streams:
                del self._streams[stream]
                stream.cancel()

    async def interrupt(self) -> None:
        streams, aborts = dict(self._streams), []
        for stream, sample in streams.items():
            sample.interrupted = True
            if sample.awaits_experts:
                aborts.append(self._dialect.abort(sample.stream_id))
            else:
                stream.cancel()  # closing its connection aborts it in the server
        await asyncio.gather(*(self._post_all([abort]) for abort in aborts))
        await asyncio.gather(*streams, return_exceptions=True)

    def check(self) -> None:
        if self._process:
            self._process.check()

    async def close(self) -> None:
        if self._process:
            self._process.kill()
            await self._session.close()
        self._image_thread.shutdown(wait=False, cancel_futures=True)

    async def _start(self, folder: Path) -> None:
        check_served_replay(self._config.spec, self._config.generation, json.loads((folder / CONFIG).read_bytes()))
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
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # an abort must not wait for a stream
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

    async def _complete(self, sample: Sample) -> None:
        request = sample.request
        if request.sampling.stop and self._tokenizer is None:
            raise InvalidRequest("it has stop strings, and the job's spec.sampling.stop has none.")
        if request.experts_from is not None and not self._config.spec.algorithm.routing_replay:
            raise InvalidRequest("it asks for experts, and the job has no spec.algorithm.routingReplay.")
        if request.images:
            sample.shown = await asyncio.wrap_future(self._image_thread.submit(self._show, request))
        # The server may end a stream for reasons of its own.
        while sample.completion.finish == "interrupted" and not sample.interrupted:
            async with self._slots:
                await self._stream(sample)

    def _show(self, request: Request) -> Shown:
        from rljob_worker.generation.external.images import Images  # brings torch with it

        if self._limits.placeholder is None:
            raise InvalidRequest("it has images, and the model's config.json names no image_token_id.")
        if self._images is None:
            trusted, only_repeats = (
                self._config.spec.models.actor.trust_remote_code,
                self._dialect.only_repeats_placeholders,
            )
            self._images = Images(self._folder, trusted, self._limits.placeholder, only_repeats)
        shown: Shown = self._images.show(request)
        return shown

    async def _stream(self, sample: Sample) -> None:
        got_tokens = aborted = False
        ask = sample.begin_stream()
        if self._config.spec.algorithm.max_staleness:  # such a run does not repeat exactly, whatever its seeds
            ask = replace(ask, seed=None)
        async with self._post(self._dialect.generate(ask), InvalidRequest) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = self._read(line)
                self._config.on_progress()
                got_tokens |= bool(event.tokens)
                sample.take(event)
                if sample.has_enough and not sample.awaits_experts:
                    return
                if sample.has_enough and not aborted:
                    aborted = True
                    await self._post_all([self._dialect.abort(sample.stream_id)])
        sample.end_stream()
        if not got_tokens:
            raise BackendFailed(f"{self._name} ended a request without a token.")

    def _read(self, line: bytes) -> Event:
        event = json.loads(line.removeprefix(b"data: "))
        if error := event.get("error"):
            at_fault = InvalidRequest if isinstance(error, dict) and error.get("code") == 400 else BackendFailed
            raise at_fault(f"{self._name} answered: {str(error)[:500]}")
        return self._dialect.read(event)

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
