"""The generators that take turns with training on the trainer's own devices."""

import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist

from rljob_api.dimensions import Dimensions
from rljob_api.memory import resident_bytes
from rljob_api.plan import make_plan
from rljob_worker.core.records import derive_seed
from rljob_worker.generation.backend import BackendConfig
from rljob_worker.generation.base import Generator
from rljob_worker.generation.builtin.create import create_decoder
from rljob_worker.generation.builtin.generator import BuiltinGenerator
from rljob_worker.generation.builtin.lockstep import Leader, follow
from rljob_worker.generation.external.backend import ExternalBackend
from rljob_worker.modeling.loading import compute_dtype, load_config
from rljob_worker.replicas.stored_form import Weights, for_servers
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.runtime.devices import gpu_bytes
from rljob_worker.runtime.ranks import TIMEOUT
from rljob_worker.weights.publishing import spool, take_part
from rljob_worker.weights.staging import Staging, Version

_SHARED_MEMORY = Path("/dev/shm")


class LocalGenerator(Protocol):
    """One for each rank. Those of `devices_each` neighbouring ranks are parts of the same generator."""

    generator: Generator | None  # None on a rank that only lends its device

    def take_weights(self, step: int) -> None:
        """From the next `awake` on, it has the actor's, which are of this step."""

    def awake(self) -> AbstractAsyncContextManager[None]:
        """It generates inside this. Afterwards the devices' memory is the trainer's again."""

    async def close(self) -> None: ...


class LocalBuiltin:
    """A tensor group's first rank takes the requests, and the others follow it. Unless it is small, it sleeps empty."""

    _step: int

    def __init__(self, config: RolloutsConfig) -> None:
        size = config.generation.devices_each
        tensor_group = dist.new_subgroups(size, timeout=TIMEOUT)[0] if size > 1 else None
        self._weights = config.actor.weights
        self._may_keep = resident_bytes(
            config.spec, make_plan(config.spec), _sizes(config), gpu_bytes(config.ranks.device)
        )
        self._decoder = create_decoder(config.spec, config.folder, config.ranks.device, tensor_group, config.has_images)
        self._on_step = partial(config.reporter.progress, "generating")
        # Always gloo, so that waiting for a tool never holds a GPU.
        self._control = dist.new_subgroups(size, timeout=TIMEOUT, backend="gloo")[0] if size > 1 else None
        leads = config.ranks.rank % size == 0
        self._leader = Leader(self._decoder, self._control) if leads and self._control else None
        self.generator: Generator | None = (
            BuiltinGenerator(self._leader or self._decoder, self._on_step) if leads else None
        )

    def take_weights(self, step: int) -> None:
        self._step = step

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        self._decoder.load_weights(self._weights(self._decoder.wants_adapters_apart), self._step)
        yield
        if self._leader:
            self._leader.dismiss()
        elif self._control:
            follow(self._decoder, self._control, self._on_step)
        if self._decoder.nbytes > self._may_keep:
            self._decoder.unload()

    async def close(self) -> None:
        """It holds nothing outside this process."""


class LocalServer:
    """vLLM or SGLang, started by the first rank of each group. A pod's servers read one copy of the weights."""

    _step: int

    def __init__(self, config: RolloutsConfig) -> None:
        self._config, ranks = config, config.ranks
        self._weights: Weights = config.actor.weights
        if ranks.local_rank == 0:  # the others only help to gather them
            self._weights = for_servers(config.spec, config.folder, self._weights, config.has_images)
        self._staging = Staging(_fastest_scratch(config))
        on_progress = partial(config.reporter.progress, "generating")
        own = BackendConfig(
            config.spec, config.generation, config.assignment.accelerator, on_progress, ranks.local_rank
        )
        self._backend = ExternalBackend(own) if ranks.rank % config.generation.devices_each == 0 else None
        self.generator: Generator | None = self._backend

    def take_weights(self, step: int) -> None:
        self._step = step

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        config, version = self._config, str(Version(self._config.assignment.attempt, self._step))
        writes, folder = config.ranks.local_rank == 0, self._staging.folder(version)
        if writes:
            dtype = compute_dtype(config.spec.models.actor.dtype, config.ranks.device)
            spool(self._weights(), config.folder, self._staging.begin(version, keep=[]), dtype)
        else:
            take_part(self._weights())
        torch.cuda.empty_cache()
        config.ranks.barrier()  # the weights are written, and every rank has made room
        if self._backend:
            config.reporter.progress(f"loading weights into {config.generation.backend}")
            await self._backend.load(folder, self._step)
        config.ranks.barrier()
        for shard in folder.glob("*.safetensors") if writes else ():
            shard.unlink()
        yield
        if self._backend:
            await self._backend.sleep()

    async def close(self) -> None:
        if self._backend:
            await self._backend.close()
        if self._config.ranks.local_rank == 0:
            self._staging.keep_only([])


def _sizes(config: RolloutsConfig) -> Dimensions | None:
    return Dimensions.read(load_config(config.folder, config.spec.models.actor.trust_remote_code).to_dict())


def _fastest_scratch(config: RolloutsConfig) -> str:
    """On a GPU machine, shared memory, if the weights take under half of what is free there."""
    sizes = _sizes(config)
    if config.ranks.device.type != "cuda" or not sizes or not _SHARED_MEMORY.is_dir():
        return config.assignment.scratch
    needed = sizes.parameters * compute_dtype(config.spec.models.actor.dtype, config.ranks.device).itemsize
    # All of a pod's ranks must choose alike, and the same name lets a new attempt clear what a killed one left.
    if not all(config.ranks.all_gather(2 * needed < shutil.disk_usage(_SHARED_MEMORY).free)):
        return config.assignment.scratch
    return str(_SHARED_MEMORY / f"rljob-{derive_seed(config.assignment.output, config.assignment.index):x}")
