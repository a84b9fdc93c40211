"""A generation server's state: which weights it holds and serves, and the requests that run on them."""

import asyncio
import errno
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import aiohttp

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_api.spec.pods import GenerationSpec
from rljob_worker.generation.backend import Backend, BackendFailed
from rljob_worker.generation.base import Completion
from rljob_worker.generation.limits import ModelLimits
from rljob_worker.generation.messages import Fetch, Generate, Serve, ServerState
from rljob_worker.weights.inventory import BrokenWeights
from rljob_worker.weights.staging import Staging, Version
from rljob_worker.weights.transfer import StoredVersions, pull, worker_source
from rljob_worker.weights.working_copy import WorkingCopy

# A first start may compile kernels and capture graphs.
START_SECONDS = 1800.0


class Refused(Exception):
    """This server cannot do that now. Another may, or this one later."""


class Damaged(Refused):
    """What it pulled, or made of that, is not what the trainer said."""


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
        self,
        backend: Backend,
        pulse: Pulse,
        assignment: Assignment,
        session: aiohttp.ClientSession,
        settings: GenerationSpec,
    ) -> None:
        self.state = ServerState()
        self.staging = Staging(assignment.scratch)
        self.activity = "waiting for weights"
        self.running = 0  # samples
        self.tokens_generated = 0
        self.wholes_pulled = 0
        self._backend = backend
        self._pulse = pulse
        self._output = assignment.output
        self._session = session
        self._timeout = settings.timeout_seconds
        self._copy = WorkingCopy(assignment.scratch, self.staging)
        # To pass on to servers that join. Beside it and the working copy, a size for two versions has no room for more.
        self._keeps_whole = settings.staging_size is None
        self._attempt = 0  # the latest that it has heard of
        self._limits = ModelLimits(0, 0)
        self._changing = asyncio.Lock()  # held through a fetch or a switch
        self._steady = asyncio.Event()  # clear while the backend's weights are changing
        self._steady.set()
        self._failure: Exception | None = None

    @property
    def tokens_prefilled(self) -> int | None:
        return self._backend.prefilled_tokens

    async def fetch(self, call: Fetch) -> None:
        parcel = call.parcel
        async with self._changing:
            self._refuse_abandoned(parcel.version)
            if parcel.name in self.state.parcels:
                return
            try:
                if parcel.kind == "whole":
                    await self._forget_files()
                if call.source:
                    source = worker_source(self._session, call.source, parcel.name)
                else:
                    stored = await asyncio.to_thread(StoredVersions, self._output)
                    source = stored.source(parcel.name, self._timeout)
                folder = await asyncio.to_thread(self.staging.begin, parcel.name, self.state.parcels)
                with self._doing(f"fetching the weights of step {parcel.version.step}"):
                    await pull(parcel.inventory, source, folder)
            except Exception as error:  # each kind of storage has errors of its own
                self._fail_if_disk_is_full(error)
                lost = isinstance(error, BrokenWeights | FileNotFoundError) or getattr(error, "status", None) == 404
                name, cause = call.source or "the job's storage", str(error) or repr(error)
                raise (Damaged if lost else Refused)(f"cannot fetch weights from {name}: {cause}") from error
            self.wholes_pulled += parcel.kind == "whole"
            self._update(parcels=(*self.state.parcels, parcel.name))

    async def serve(self, call: Serve) -> None:
        # A caller that goes away must not leave the working copy or the backend with half of a version.
        await asyncio.shield(self._serve(call))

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

    async def _serve(self, call: Serve) -> None:
        async with self._changing:
            self._refuse_abandoned(call.version)
            if self.state.leaving:
                raise Refused("it is leaving.")
            if call.version != self.state.fetched:
                await self._patch(call)
            if call.version != self.state.serving:
                await self._switch(call.version)
            await self._keep_only(call.keep)

    async def _patch(self, call: Serve) -> None:
        """While it goes on generating."""
        way, held = call.way, self.state
        connects = way and way[-1].version == call.version and way[0].since in (None, held.fetched)
        if not connects or any(parcel.name not in held.parcels for parcel in way):
            raise Refused(f"it has not fetched version {call.version}.")
        try:
            with self._doing(f"patching the weights to step {call.version.step}"):
                if way[0].kind == "whole":
                    await asyncio.to_thread(self._copy.start_from, way[0])
                if way[-1].kind == "difference" and not self._keeps_whole:
                    await self._keep_only([parcel.name for parcel in way if parcel.kind == "difference"])
                await asyncio.to_thread(self._copy.patch, [parcel for parcel in way if parcel.kind != "whole"])
        except Exception as error:
            self._fail_if_disk_is_full(error)
            await self._forget_files()
            raise Damaged(f"cannot patch its weights, and needs a whole version: {error}") from error
        self._update(fetched=call.version)

    async def _switch(self, version: Version) -> None:
        limit = self._timeout if self.state.serving else START_SECONDS
        self._steady.clear()
        try:
            with self._doing(f"loading the weights of step {version.step}"):
                async with asyncio.timeout(limit):
                    await self._backend.interrupt()
                    await self._backend.load(self._copy.folder, version.step)
            self._limits = ModelLimits.read(self._copy.folder)
        except Exception as error:
            late = isinstance(error, TimeoutError)
            self._failure = BackendFailed(f"loading weights took over {limit:g} s.") if late else error
            self._update(serving=None, leaving=True)
            raise Refused(f"cannot load weights: {self._failure}") from error
        finally:
            self._steady.set()
        self._update(serving=version)
        self.activity = f"serving the weights of step {version.step}"

    async def _keep_only(self, parcels: Collection[str]) -> None:
        self._update(parcels=tuple(name for name in self.state.parcels if name in parcels))
        await asyncio.to_thread(self.staging.keep_only, self.state.parcels)

    async def _forget_files(self) -> None:
        """The backend goes on with the weights that it has loaded."""
        self._update(fetched=None)
        await self._keep_only(())
        await asyncio.to_thread(self._copy.discard)

    def _fail_if_disk_is_full(self, error: Exception) -> None:
        if getattr(error, "errno", None) == errno.ENOSPC:
            self._failure = UserError(
                "spec.generation.stagingSize: a server has no room for two versions of the weights. "
                "Raise it, or free space on the node.",
                "DiskFull",
            )

    def _refuse_abandoned(self, version: Version) -> None:
        self._attempt = max(self._attempt, version.attempt)
        if version.attempt < self._attempt:
            raise Refused(f"attempt {version.attempt} was followed by attempt {self._attempt}.")

    def _update(self, **changes: object) -> None:
        self.state = self.state.model_copy(update={**changes, "warnings": self._backend.warnings})

    @contextmanager
    def _doing(self, activity: str) -> Iterator[None]:
        before, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = before
