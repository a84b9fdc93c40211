"""A generation server's state: which weights it holds and serves, and the requests that run on them."""

import asyncio
import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_worker.generation.backend import Backend, BackendFailed
from rljob_worker.generation.base import Completion
from rljob_worker.generation.limits import ModelLimits
from rljob_worker.generation.messages import Fetch, Generate, Serve, ServerState
from rljob_worker.weights.staging import Staging, Version
from rljob_worker.weights.transfer import StoredVersions, pull, worker_source

# A first start may compile kernels and capture graphs.
START_SECONDS = 1800.0


class Refused(Exception):
    """This server cannot do that now. Another may, or this one later."""


class Pulse:
    """When the backend last got on with its work."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def beat(self) -> None:
        self._last = time.monotonic()

    @property
    def silence(self) -> float:
        return time.monotonic() - self._last


class Service:
    def __init__(
        self, backend: Backend, pulse: Pulse, assignment: Assignment, session: aiohttp.ClientSession, timeout: float
    ) -> None:
        self.state = ServerState()
        self.staging = Staging(assignment.scratch)
        self.activity = "waiting for weights"
        self.running = 0  # samples
        self.tokens_generated = 0
        self._backend = backend
        self._pulse = pulse
        self._output = assignment.output
        self._session = session
        self._timeout = timeout
        self._limits = ModelLimits(0, 0)
        self._changing = asyncio.Lock()  # held through a fetch or a switch
        self._steady = asyncio.Event()  # clear while the backend's weights are changing
        self._steady.set()
        self._failure: Exception | None = None

    @property
    def tokens_prefilled(self) -> int | None:
        return self._backend.prefilled_tokens

    async def fetch(self, call: Fetch) -> None:
        async with self._changing:
            self._refuse_abandoned(call.version)
            if call.version in (self.state.fetched, self.state.serving):
                self._update(fetched=call.version)
                return
            self._update(fetched=self.state.serving)
            try:
                if call.source:
                    source = worker_source(self._session, call.source, call.version)
                else:
                    stored = await asyncio.to_thread(StoredVersions, self._output)
                    source = stored.source(call.version, self._timeout)
                folder = await asyncio.to_thread(self.staging.begin, call.version, [self.state.serving])
                with self._doing(f"fetching the weights of step {call.version.step}"):
                    await pull(call.inventory, source, folder)
            except Exception as error:  # each kind of storage has errors of its own
                if getattr(error, "errno", None) == errno.ENOSPC:
                    self._failure = UserError(
                        "spec.generation.stagingSize: a server has no room for two versions of the weights. "
                        "Raise it, or free space on the node.",
                        "DiskFull",
                    )
                source_name = call.source or "the job's storage"
                raise Refused(f"cannot fetch weights from {source_name}: {str(error) or repr(error)}") from error
            self._update(fetched=call.version)

    async def serve(self, call: Serve) -> None:
        # A caller that goes away must not leave the backend with half of a version.
        await asyncio.shield(self._switch(call.version))

    async def generate(self, call: Generate) -> list[Completion]:
        while not self._steady.is_set():
            await self._steady.wait()
        serving = self.state.serving
        if self.state.leaving:
            return [Completion() for _ in call.requests]
        if serving is None or serving.attempt != call.oldest.attempt or serving < call.oldest:
            raise Refused(f"it serves version {serving}, and the request needs {call.oldest}.")
        for request in call.requests:
            self._limits.check(request)
        if not self.running:
            self._pulse.beat()
        self.running += len(call.requests)
        try:
            completions = await self._backend.generate(call.requests)
        except BackendFailed as error:
            self._failure = error
            raise Refused(str(error)) from error
        finally:
            self.running -= len(call.requests)
        self.tokens_generated += sum(len(completion.token_ids) for completion in completions)
        return completions

    def check(self) -> None:
        """Raises if this server is of no further use, so that it ends and is replaced."""
        if self._failure:
            raise self._failure
        self._backend.check()
        if self.running and self._pulse.silence > self._timeout:
            raise BackendFailed(f"no token came for {self._timeout:g} s (spec.generation.timeoutSeconds).")

    async def leave(self) -> None:
        """Hands back the running requests with the tokens that they have."""
        self._update(leaving=True)
        if self.running and self._steady.is_set():
            await self._backend.interrupt()
        self._steady.set()

    async def _switch(self, version: Version) -> None:
        async with self._changing:
            if version != self.state.fetched or self.state.leaving:
                raise Refused(f"it has not fetched version {version}, or is leaving.")
            if version == self.state.serving:
                return
            limit = self._timeout if self.state.serving else START_SECONDS
            self._steady.clear()
            try:
                with self._doing(f"loading the weights of step {version.step}"):
                    async with asyncio.timeout(limit):
                        await self._backend.interrupt()
                        await self._backend.load(self.staging.folder(version), version.step)
                self._limits = ModelLimits.read(self.staging.folder(version))
            except Exception as error:
                late = isinstance(error, TimeoutError)
                self._failure = BackendFailed(f"loading weights took over {limit:g} s.") if late else error
                self._update(serving=None, leaving=True)
                raise Refused(f"cannot load weights: {self._failure}") from error
            finally:
                self._steady.set()
            self._update(serving=version)
            self.activity = f"serving the weights of step {version.step}"

    def _refuse_abandoned(self, version: Version) -> None:
        newest = max(held.attempt for held in (version, self.state.fetched, self.state.serving) if held)
        if version.attempt < newest:
            raise Refused(f"attempt {version.attempt} was followed by attempt {newest}.")

    def _update(self, **changes: Version | bool | None) -> None:
        self.state = self.state.model_copy(update={**changes, "warnings": self._backend.warnings})

    @contextmanager
    def _doing(self, activity: str) -> Iterator[None]:
        before, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = before
