"""What the trainer offers: a whole version, and the patches that lead from it and others to the newest. No torch."""

from typing import Literal

from rljob_api.protocol import Message
from rljob_worker.weights.inventory import Inventory
from rljob_worker.weights.staging import Version

Kind = Literal["whole", "difference", "adapters"]


def parcel_name(kind: Kind, version: Version) -> str:
    return str(version) if kind == "whole" else f"{version}.{kind}"


class Parcel(Message):
    """A folder that travels as one, and never changes. With LoRA, the whole is the model without its adapters."""

    kind: Kind
    version: Version
    inventory: Inventory
    since: Version | None = None  # what a difference applies to

    @property
    def name(self) -> str:
        return parcel_name(self.kind, self.version)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.inventory.files.values())


class Release(Message):
    version: Version
    whole: Parcel | None  # None while the trainer replaces it
    patches: tuple[Parcel, ...] = ()  # differences in a row, which may begin before `whole`; or the adapters

    @property
    def parcels(self) -> list[Parcel]:
        return [*filter(None, [self.whole]), *self.patches]

    def way_from(self, held: Version | None) -> list[Parcel] | None:
        """What to apply, in order, to a copy that is at `held`. None if there is no way now."""
        if held == self.version:
            return []
        for index, patch in enumerate(self.patches):
            if held and patch.since == held:
                return list(self.patches[index:])
        if self.whole is None:
            return None
        return [self.whole, *(each for each in self.patches if not each.since or each.since >= self.whole.version)]
