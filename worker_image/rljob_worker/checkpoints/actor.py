"""The actor in a checkpoint of any layout, read a whole tensor at a time by any one process."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rljob_api.errors import UserError
from rljob_api.spec.models import LoraSpec
from rljob_worker.checkpoints.catalog import STATE, Checkpoint
from rljob_worker.checkpoints.tensors import Files, TensorReader
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.output.store import Store

_WEIGHT = "actor.weight."
_ACTOR = "spec.models.actor"


class SavedActor:
    def __init__(self, store: Store, checkpoint: Checkpoint, progress: Callable[[], None] = lambda: None) -> None:
        folder = store.within(checkpoint.folder)
        self._location, self._reader = folder.location, TensorReader(Files(folder, progress))
        self.extra: dict[str, Any] = json.loads(folder.read(STATE) or b"")["extra"]
        self.names = {key.removeprefix(_WEIGHT) for key in self._reader.keys if key.startswith(_WEIGHT)}
        self.has_adapters = any(".lora_A." in name for name in self.names)
        self._inputs = self.extra.get("lineage", {}).get("inputs", {})  # release 0.1.0 recorded none

    def read(self, name: str) -> Tensor:
        try:
            return self._reader.read(_WEIGHT + name)
        except FileNotFoundError:
            raise UserError(
                f"{self._location} was removed while it was read, as a running job does with its older checkpoints. "
                "Try again with a newer one, or raise that job's checkpoint.keep.",
                "CheckpointNotFound",
            ) from None

    def check_base(self, identity: str, field: str) -> None:
        """Adapters mean something only on the weights that they were trained on."""
        if self.has_adapters and self._inputs.get("weights", {}).get(_ACTOR, identity) != identity:
            message = f"{field}: the adapters in {self._location} were trained on other weights. Name that model."
            raise UserError(message, "ModelChanged")

    def weights(self, base: Blueprint, lora: LoraSpec | None) -> Iterator[tuple[str, Tensor]]:
        """Each of the base model's weights as training left it, with any adapter merged."""
        sides = {name: _sides_of(name) for name in base.tensors}
        if unknown := self.names.difference(sides, *sides.values()):
            raise self._misfit(f"the model has no {min(unknown)}")
        for name, like in base.tensors.items():
            weight = self.read(name) if name in self.names else base.starting_weight(name)
            terms = [weight]
            if sides[name][0] in self.names:
                down, up = map(self.read, sides[name])
                change = up @ down * (self._alpha(lora) / len(down))
                is_transposed = isinstance(base.model.get_submodule(name.removesuffix(".weight")), Conv1D)
                terms.append(change.T if is_transposed else change)
            if wrong := [list(term.shape) for term in terms if term.shape != like.shape]:
                raise self._misfit(f"its {name} is {wrong[0]}, and the model's {list(like.shape)}")
            yield name, (weight + terms[1] if terms[1:] else weight).to(like.dtype)

    def _alpha(self, lora: LoraSpec | None) -> float:
        if alpha := self._inputs.get("settings", {}).get(f"{_ACTOR}.lora.alpha", lora and lora.alpha):
            return float(alpha)
        raise UserError(f"{_ACTOR}.lora: {self._location} does not say how its adapters are scaled. Give their alpha.")

    def _misfit(self, problem: str) -> UserError:
        message = f"{self._location} does not fit this model: {problem}. Name the model that its job began with."
        return UserError(message, "CheckpointIncompatible")


def _sides_of(weight: str) -> list[str]:
    return [f"{weight.removesuffix('.weight')}.lora_{side}.default.weight" for side in "AB"]
