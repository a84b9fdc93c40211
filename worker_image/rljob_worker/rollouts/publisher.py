"""Gets the first rank's weights to the fleet. The trainer waits only while they are copied to host memory."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from torch import Tensor

from rljob_worker.core.records import Group
from rljob_worker.modeling.loading import compute_dtype
from rljob_worker.rollouts.base import RolloutsConfig
from rljob_worker.rollouts.fleet.members import Release
from rljob_worker.runtime.machine import free_memory
from rljob_worker.weights.files import SEES_IMAGES
from rljob_worker.weights.publishing import copy_description
from rljob_worker.weights.shards import SHARD_BYTES, fill_shards, save_shards
from rljob_worker.weights.staging import Staging, Version
from rljob_worker.weights.transfer import StoredVersions

_Shard = dict[str, Tensor]
_SHARE_OF_FREE_MEMORY = 0.5  # for shards that wait to be written


class Publisher:
    def __init__(self, config: RolloutsConfig, announce: Callable[[Release], None]) -> None:
        self._config, self._announce, assignment = config, announce, config.assignment
        self._staging = Staging(assignment.scratch)
        self._stored = StoredVersions(assignment.output) if config.spec.generation.weight_sync == "storage" else None
        self._writer = ThreadPoolExecutor(1, "publisher")
        self.writing: Future[None] = self._writer.submit(lambda: None)
        self.newest = Version(assignment.attempt, 0)

        self._lock = threading.RLock()
        self._written: Release | None = None  # and not announced yet
        self._announced: Version | None = None
        self._holds: dict[Future[Group], Version] = {}

    def publish(self, step: int, weights: Iterable[tuple[str, Tensor]]) -> None:
        """`writing` is done."""
        config = self._config
        self.newest = Version(config.assignment.attempt, step)
        room = int(free_memory() * _SHARE_OF_FREE_MEMORY) // SHARD_BYTES if config.spec.algorithm.max_staleness else 1
        shards = _Handover(max(room, 1))
        self.writing = self._writer.submit(self._write, self.newest, shards)
        shards.fill(fill_shards(weights, compute_dtype(config.spec.models.actor.dtype, config.ranks.device)))

    def hold_for(self, groups: Sequence[Future[Group]]) -> None:
        """Servers get nothing later than `newest` until these are done, so that all are sampled from it."""
        with self._lock:
            self._holds |= dict.fromkeys(groups, self.newest)
        for group in groups:
            group.add_done_callback(self._let_go)

    def close(self) -> None:
        self._writer.shutdown()
        self._staging.keep_only([])
        if self._stored:
            self._stored.delete_before(Version(self._config.assignment.attempt + 1, 0))

    def _write(self, version: Version, shards: "_Handover") -> None:
        try:
            with self._lock:
                self._written, announced = None, self._announced
            # The version in service stays for the transfers that are under way. One that was held back is overtaken.
            folder = self._staging.begin(version, keep=[announced])
            copy_description(self._config.folder, folder)
            if self._config.has_images:
                (folder / SEES_IMAGES).touch()
            inventory = save_shards(shards, folder)
        finally:
            shards.discard_rest()
        if self._stored:
            self._stored.delete_before(announced or version)
            self._stored.put(version, folder)
        with self._lock:
            self._written = Release(version, inventory)
            self._announce_if_free()

    def _let_go(self, group: Future[Group]) -> None:
        with self._lock:
            del self._holds[group]
            if not group.cancelled():
                self._announce_if_free()

    def _announce_if_free(self) -> None:
        if self._written and all(self._written.version <= version for version in self._holds.values()):
            self._announce(self._written)
            self._announced, self._written = self._written.version, None


class _Handover:
    """Shards from one thread to another, of which neither is left waiting when the other fails."""

    def __init__(self, room: int) -> None:
        self._queue: queue.Queue[_Shard | bool] = queue.Queue(room)  # last comes whether that was all
        self._ended = False

    def fill(self, shards: Iterable[_Shard]) -> None:
        whole = False
        try:
            for shard in shards:
                self._queue.put(shard)
            whole = True
        finally:
            self._queue.put(whole)

    def __iter__(self) -> Iterator[_Shard]:
        while isinstance(item := self._queue.get(), dict):
            yield item
        self._ended = True
        if not item:
            raise EOFError("the weights ended early")

    def discard_rest(self) -> None:
        with suppress(EOFError):
            for shard in () if self._ended else self:
                shard.clear()
