"""The parcels of weights that the first rank offers the fleet, on its disk and perhaps in the job's storage."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rljob_worker.core.records import Group
from rljob_worker.weights.inventory import Inventory
from rljob_worker.weights.release import Kind, Parcel, Release, parcel_name
from rljob_worker.weights.staging import Staging, Version
from rljob_worker.weights.transfer import StoredVersions

# A new server applies all differences since the whole version. So that is renewed after this many, or sooner if they
# add up to its size.
MOST_DIFFERENCES = 64


class Shelf:
    """Uploading, announcing and deleting go on while the trainer computes."""

    def __init__(
        self, staging: Staging, stored: StoredVersions | None, attempt: int, announce: Callable[[Release], None]
    ) -> None:
        self.bytes_written = 0
        self._staging, self._stored, self._attempt, self._announce = staging, stored, attempt, announce
        self._release = Release(version=Version(attempt, 0), whole=None)
        self._not_uploaded: list[Parcel] = []
        self._thread = ThreadPoolExecutor(1, "shelf")
        self.offering: Future[None] = self._thread.submit(lambda: None)

        self._lock = threading.RLock()
        self._ready: Release | None = None  # and not announced yet
        self._announced = self._release
        self._holds: dict[Future[Group], Version] = {}

    def begin(self, kind: Kind, version: Version) -> Path:
        self.offering.result()
        return self._staging.begin(parcel_name(kind, version), keep=self._in_use())

    def add(self, kind: Kind, version: Version) -> None:
        """What `begin`'s folder now holds. A difference may retire the whole version: see `lacks_whole`."""
        folder, before = self._staging.folder(parcel_name(kind, version)), self._release
        (inventory := Inventory.of(folder)).write(folder)
        since = before.version if kind == "difference" else None
        parcel = Parcel(kind=kind, version=version, inventory=inventory, since=since)
        if kind == "whole":
            self._release = Release(version=version, whole=parcel, patches=before.patches)
        elif kind == "adapters":
            self._release = Release(version=version, whole=before.whole, patches=(parcel,))
        else:
            self._release = _with_difference(before, parcel)
        self.bytes_written += parcel.size
        self._not_uploaded.append(parcel)

    @property
    def lacks_whole(self) -> bool:
        return self._release.whole is None

    def start_over(self) -> None:
        """What is on offer goes when the next whole version is."""
        self._release = Release(version=self._release.version, whole=None)

    def offer(self) -> None:
        self.offering.result()
        parcels, self._not_uploaded = self._not_uploaded, []
        if self._release.parcels:
            self.offering = self._thread.submit(self._offer, self._release, parcels)

    def hold_for(self, groups: Sequence[Future[Group]]) -> None:
        """Servers get nothing later than the newest version until these are done, so that all are sampled from it."""
        with self._lock:
            self._holds |= dict.fromkeys(groups, self._release.version)
        for group in groups:
            group.add_done_callback(self._let_go)

    def close(self) -> None:
        self._thread.shutdown()
        self._keep_only(set())

    def _offer(self, release: Release, new: list[Parcel]) -> None:
        for parcel in new:
            if self._stored:
                self._stored.put(parcel.name, self._staging.folder(parcel.name))
        with self._lock:
            self._ready = release
            self._announce_if_free()
        self._keep_only(self._in_use())

    def _in_use(self) -> set[str]:
        with self._lock:
            releases = filter(None, [self._announced, self._ready, self._release])
            return {parcel.name for release in releases for parcel in release.parcels}

    def _keep_only(self, names: set[str]) -> None:
        self._staging.keep_only(names)
        if self._stored:
            self._stored.keep_only(names, self._attempt)

    def _let_go(self, group: Future[Group]) -> None:
        with self._lock:
            del self._holds[group]
            if not group.cancelled():
                self._announce_if_free()

    def _announce_if_free(self) -> None:
        if self._ready and all(self._ready.version <= version for version in self._holds.values()):
            self._announce(self._ready)
            self._announced, self._ready = self._ready, None


def _with_difference(release: Release, difference: Parcel) -> Release:
    whole, patches = release.whole, [*release.patches, difference]
    assert whole

    def are_too_many() -> bool:
        return len(patches) > MOST_DIFFERENCES or sum(patch.size for patch in patches) > whole.size

    while are_too_many() and patches[0].version <= whole.version:  # they are only for servers that are behind
        del patches[0]
    return Release(version=difference.version, whole=None if are_too_many() else whole, patches=tuple(patches))
