"""The generators that take turns with training on the trainer's own devices."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist

from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.base import Generator
from rljob_worker.generation.builtin.create import create_decoder
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.generation.external.backend import ExternalBackend
from rljob_worker.modeling.loading import compute_dtype
from rljob_worker.ranks import TIMEOUT
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.weights.publishing import spool, take_part
from rljob_worker.weights.staging import Staging, Version


class LocalGenerator(Protocol):
    """One for each rank. Those of `devices_each` neighbouring ranks are parts of the same generator."""

    generator: Generator | None  # None on a rank that only lends its device

    def take_weights(self, step: int) -> None:
        """The actor's, now. A collective."""

    def awake(self) -> AbstractAsyncContextManager[None]:
        """It generates inside this. Afterwards the devices' memory is the trainer's again."""

    async def close(self) -> None: ...


class LocalBuiltin:
    """The ranks of a tensor group all run it, and sample the same tokens. It has weights only while awake."""

    _step: int

    def __init__(self, config: RolloutsConfig) -> None:
        size = config.generation.devices_each
        tensor_group = dist.new_subgroups(size, timeout=TIMEOUT)[0] if size > 1 else None
        self._weights = config.weights
        self._decoder = create_decoder(config.spec, config.folder, config.ranks.device, tensor_group)
        on_step = partial(config.reporter.progress, "generating")
        self.generator: Generator | None = BuiltinGenerator(self._decoder, on_step=on_step)

    def take_weights(self, step: int) -> None:
        self._step = step

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        self._decoder.load_weights(self._weights(), self._step)
        yield
        self._decoder.unload()

    async def close(self) -> None:
        """It holds nothing outside this process."""


class LocalServer:
    """vLLM or SGLang, started by the first rank of each group. A pod's servers read one copy of the weights."""

    _folder: Path
    _step: int

    def __init__(self, config: RolloutsConfig) -> None:
        self._config, ranks = config, config.ranks
        self._staging = Staging(config.assignment.scratch)
        on_progress = partial(config.reporter.progress, "generating")
        own = BackendConfig(
            config.spec, config.generation, config.assignment.accelerator, on_progress, ranks.local_rank
        )
        self._backend = ExternalBackend(own) if ranks.rank % config.generation.devices_each == 0 else None
        self.generator: Generator | None = self._backend

    def take_weights(self, step: int) -> None:
        config, version = self._config, Version(self._config.assignment.attempt, step)
        if config.ranks.local_rank == 0:
            dtype = compute_dtype(config.spec.models.actor.dtype, config.ranks.device)
            spool(config.weights(), config.folder, self._staging.begin(version, keep=[]), dtype)
        else:
            take_part(config.weights())
        self._folder, self._step = self._staging.folder(version), step

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        torch.cuda.empty_cache()
        self._config.ranks.barrier()  # the weights are written, and every rank has made room
        if self._backend:
            self._config.reporter.progress(f"loading weights into {self._config.generation.backend}")
            await self._backend.load(self._folder, self._step)
        yield
        if self._backend:
            await self._backend.sleep()

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()
