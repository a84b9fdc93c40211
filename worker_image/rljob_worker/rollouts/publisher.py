"""Gets the actor to the fleet as a whole version, a difference from the last one, or adapters. Every rank has one."""

from collections.abc import Callable
from pathlib import Path

import torch

from rljob_worker.replicas.served import ServedActor
from rljob_worker.rollouts.shelf import Shelf
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.collector import Collector
from rljob_worker.weights.difference import DIFFERENCE_FILE
from rljob_worker.weights.release import Kind
from rljob_worker.weights.staging import Version


class Publisher:
    """Only the first rank has a shelf. `describe` puts all but the weights into a whole version's folder."""

    def __init__(
        self,
        actor: ServedActor,
        dtype: torch.dtype,
        ranks: Ranks,
        shelf: Shelf | None,
        describe: Callable[[Path], None],
    ) -> None:
        self._ranks, self._shelf, self._describe = ranks, shelf, describe
        self._weights = Collector(actor.weights, dtype, ranks, remembers=not actor.adapters)
        self._adapters = Collector(actor.adapters, dtype, ranks, remembers=False) if actor.adapters else None
        self.newest: Version | None = None
        self.changed_share: float | None = None  # of the weights, in the last difference

    def publish(self, version: Version) -> None:
        is_first, self.newest = self.newest is None, version
        if is_first:
            self._write("whole")
        if self._adapters:
            self._write("adapters")
        elif not is_first:
            self._write("difference")
        self._offer()
        if self._ranks.broadcast(bool(self._shelf and self._shelf.lacks_whole)):
            self._write("whole")
            self._offer()

    def start_over(self) -> None:
        """Publishes the newest version again, which the actor must still be at, without any earlier file."""
        version, self.newest = self.newest, None
        assert version
        if self._shelf:
            self._shelf.start_over()
        self.publish(version)

    def _write(self, kind: Kind) -> None:
        assert self.newest
        folder = self._shelf.begin(kind, self.newest) if self._shelf else None
        if kind == "difference":
            self.changed_share = self._weights.write_difference(folder)
        elif kind == "adapters" and self._adapters:
            self._adapters.write_whole(folder)
        else:
            self._weights.write_whole(folder)
            if folder:
                self._describe(folder)
        if not (self._shelf and folder):
            return
        if kind == "difference" and (folder / DIFFERENCE_FILE).stat().st_size >= self._weights.nbytes:
            self._shelf.start_over()
        else:
            self._shelf.add(kind, self.newest)

    def _offer(self) -> None:
        if self._shelf:
            self._shelf.offer()
