"""The folder that a server's backend loads from, which is patched in place from one version to the next."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from rljob_worker.runtime.machine import usable_cpus
from rljob_worker.weights.difference import apply_difference
from rljob_worker.weights.release import Parcel
from rljob_worker.weights.staging import Staging


class WorkingCopy:
    """A backend reads its weights only while it loads them, so it goes on generating while they change."""

    def __init__(self, scratch: str, staging: Staging) -> None:
        self.folder = Path(scratch).absolute() / "served"
        self._staging = staging
        self._base: Parcel | None = None
        self._has_only_adapters = True

    def start_from(self, whole: Parcel) -> None:
        if whole == self._base and self._has_only_adapters:
            return  # the next ones overwrite all that earlier ones changed
        self.discard()
        self.folder.mkdir(exist_ok=True)
        draft = self.folder / ".draft"  # a running backend may read the config or the processor at any time
        for name in whole.inventory.files:
            source = self._staging.folder(whole.name) / name
            try:
                draft.hardlink_to(source)
            except OSError:
                shutil.copyfile(source, draft)
            draft.replace(self.folder / name)
            draft.unlink(missing_ok=True)  # it stays if both were the same file already
        self._base, self._has_only_adapters = whole, True

    def patch(self, patches: Sequence[Parcel]) -> None:
        """After an exception it must be discarded."""
        for parcel in patches:
            self._own_shards()
            if parcel.kind == "difference":
                self._has_only_adapters = False
                apply_difference(self._staging.folder(parcel.name), self.folder, usable_cpus())
            else:
                from rljob_worker.weights.adapters import merge_adapters  # brings torch with it

                assert self._base
                merge_adapters(self._staging.folder(parcel.name), self._staging.folder(self._base.name), self.folder)

    def discard(self) -> None:
        self._base = None
        for path in [*self.folder.glob("*.safetensors"), *self.folder.glob(".draft")]:
            path.unlink()

    def _own_shards(self) -> None:
        """The whole version that they are links to must stay as it is, for other servers to pull."""
        for path in list(self.folder.glob("*.safetensors")):
            if path.stat().st_nlink > 1:
                os.replace(shutil.copyfile(path, self.folder / ".draft"), path)
