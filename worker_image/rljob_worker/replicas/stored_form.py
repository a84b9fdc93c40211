"""Gives an engine's weights the names and shapes that they have in the model's files."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import add
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rljob_api.errors import UserError
from rljob_api.spec import RLJobSpec
from rljob_worker.engines.blueprint import empty_model
from rljob_worker.engines.stored import StoredTensors
from rljob_worker.modeling.loading import load_config, model_class, named_weights
from rljob_worker.weights.names import Conversion, Names, aliases_of
from rljob_worker.weights.pieces import Piece

Weights = Callable[..., Iterator[tuple[str, Tensor]]]
_CANNOT_REVERT = (KeyError, ValueError, RuntimeError, AttributeError)


class StoredForm:
    """`model` is empty, and of the engine's class. `shapes` are those of the files' tensors."""

    def __init__(self, model: Any, shapes: dict[str, torch.Size]) -> None:
        self._model, self._shapes, self.names = model, shapes, Names(shapes, model, aliases_of(model))
        # Tried on empty tensors, so that nothing fails on it after all the training.
        empty = _empty_weights(model)
        failed = [
            each for each in dict.fromkeys(self.names.converted.values()) if not self._reverts(each, empty, shapes)
        ]
        self.left_fused = [name for conversion in failed for name in conversion.names]
        for name in self.left_fused:
            del self.names.converted[name]

    def convert(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[str, Tensor] = {}
        for name, tensor in weights:
            conversion = self.names.converted.get(name)
            if conversion is None:
                yield from ((key, tensor) for key in self.keys_of(name))
                continue
            waiting[name] = tensor.to("cpu", copy=True)  # an engine may reuse the memory for its next tensor
            if all(each in waiting for each in conversion.names):
                parts = {each: waiting.pop(each) for each in conversion.names}
                yield from conversion.revert(parts, self._model).items()

    def keys_of(self, name: str) -> list[str]:
        """Of a weight that is not converted."""
        return self.names.plain.get(name, [name])

    def cuts(self) -> dict[str, int]:
        """Along how many of its first dimensions a converted weight may be cut for `convert_pieces`."""
        empty = _empty_weights(self._model)
        cuts = {each: int(self._reverts_by_expert(each, empty)) for each in set(self.names.converted.values())}
        return {name: cuts[conversion] for name, conversion in self.names.converted.items()}

    def convert_pieces(self, stream: Iterable[list[Piece]]) -> Iterator[list[Piece]]:
        waiting: dict[str, Tensor] = {}
        for pieces in stream:
            made: list[Piece] = []
            for piece in pieces:
                conversion = self.names.converted.get(piece.name)
                if conversion is None:
                    made += (piece._replace(name=key) for key in self.keys_of(piece.name))
                elif piece.values.shape != piece.whole:
                    made += self._revert_experts(conversion, piece) if piece.values.numel() else ()
                else:
                    waiting[piece.name] = piece.values
                    if all(each in waiting for each in conversion.names):
                        parts = {each: waiting.pop(each) for each in conversion.names}
                        made += (Piece.of(*each) for each in conversion.revert(parts, self._model).items())
            yield made

    def _revert_experts(self, conversion: Conversion, piece: Piece) -> list[Piece]:
        """A run of a stack's experts. Files hold each apart, or stack them too."""
        if all(len(keys) == 1 for keys in conversion.keys.values()):
            made = conversion.revert({piece.name: piece.values}, self._model)
            return [Piece(key, tuple(self._shapes[key]), piece.start, tensor) for key, tensor in made.items()]
        run = slice(piece.start[0], piece.start[0] + len(piece.values))
        own = replace(conversion, keys={pattern: keys[run] for pattern, keys in conversion.keys.items()})
        return [Piece.of(*each) for each in own.revert({piece.name: piece.values}, self._model).items()]

    def _reverts_by_expert(self, conversion: Conversion, empty: dict[str, Tensor]) -> bool:
        name, *others = conversion.names
        stack = empty[name]
        if others or stack.dim() != 3 or len(stack) < 2:
            return False
        try:
            made = self._revert_experts(conversion, Piece(name, tuple(stack.shape), (1, 0, 0), stack[1:]))
        except _CANNOT_REVERT:
            return False
        ends = ((piece, tuple(map(add, piece.start, piece.values.shape))) for piece in made)
        return all(end == self._shapes[piece.name] for piece, end in ends)

    def _reverts(self, conversion: Conversion, empty: dict[str, Tensor], shapes: dict[str, torch.Size]) -> bool:
        try:
            made = conversion.revert(empty, self._model)
        except _CANNOT_REVERT:
            return False
        return all(tensor.shape == shapes[key] for key, tensor in made.items())


def shapes_as_transformers_saves(model: Any) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in revert_weight_conversion(model, _empty_weights(model)).items()}


def for_servers(spec: RLJobSpec, folder: Path, weights: Weights, sees_images: bool = False) -> Weights:
    """The actor's stream for vLLM or SGLang."""
    form, read_untrained = form_for_servers(spec, folder, sees_images)
    untrained = list(read_untrained)

    def as_stored() -> Iterator[tuple[str, Tensor]]:
        yield from form.convert(weights())
        yield from untrained

    return as_stored


def form_for_servers(
    spec: RLJobSpec, folder: Path, sees_images: bool
) -> tuple[StoredForm, Iterator[tuple[str, Tensor]]]:
    """vLLM and SGLang know only the files' form, and load all that the config names: also what is never trained."""
    actor = spec.models.actor
    config = load_config(folder, actor.trust_remote_code)
    model = empty_model(config, model_class("language", sees_images), actor.trust_remote_code)
    stored = None if actor.random_weights else StoredTensors(folder)
    if stored:
        shapes = stored.shapes
    elif hasattr(config, "vision_config") and not hasattr(model.config, "vision_config"):
        whole = empty_model(config, model_class("language", sees_images=True), actor.trust_remote_code)
        shapes = shapes_as_transformers_saves(whole)
    else:
        shapes = shapes_as_transformers_saves(model)
    form = StoredForm(model, shapes)
    if form.left_fused:
        raise UserError(
            f"spec.models.actor: transformers cannot give {form.left_fused[0]} and its like their stored form back, "
            "which vLLM and SGLang need. Use the built-in generator, generation.backend: hf.",
            "InvalidModel",
        )
    # Such as a vision tower. Copies, since a mapped file can change.
    return form, ((key, stored.read(key).clone() if stored else torch.zeros(shapes[key])) for key in form.names.unused)


def _empty_weights(model: Any) -> dict[str, Tensor]:
    return {name: tensor.to("meta") for name, tensor in named_weights(model)}
