"""Gives an engine's weights the names and shapes that they have in the model's files."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rljob_api.errors import UserError
from rljob_api.plan import Generation
from rljob_api.spec import RLJobSpec
from rljob_worker.engines.blueprint import empty_model
from rljob_worker.engines.stored import StoredTensors
from rljob_worker.modeling.loading import load_config, model_class, named_weights
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.names import Conversion, Names, aliases_of

Weights = Callable[..., Iterator[tuple[str, Tensor]]]


class StoredForm:
    """`model` is empty, and of the engine's class. `shapes` are those of the files' tensors."""

    def __init__(self, model: Any, shapes: dict[str, torch.Size]) -> None:
        self._model, self.names = model, Names(shapes, model, aliases_of(model))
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
                yield from ((key, tensor) for key in self.names.plain.get(name, [name]))
                continue
            waiting[name] = tensor.to("cpu", copy=True)  # an engine may reuse the memory for its next tensor
            if all(each in waiting for each in conversion.names):
                parts = {each: waiting.pop(each) for each in conversion.names}
                yield from conversion.revert(parts, self._model).items()

    def _reverts(self, conversion: Conversion, empty: dict[str, Tensor], shapes: dict[str, torch.Size]) -> bool:
        try:
            made = conversion.revert(empty, self._model)
        except (KeyError, ValueError, RuntimeError, AttributeError):
            return False
        return all(tensor.shape == shapes[key] for key, tensor in made.items())


def shapes_as_transformers_saves(model: Any) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in revert_weight_conversion(model, _empty_weights(model)).items()}


def published_weights(
    spec: RLJobSpec, generation: Generation, ranks: Ranks, folder: Path, weights: Weights, sees_images: bool
) -> Weights:
    """The actor's stream as the job's generator takes it. Ranks that write no version only help to gather it."""
    writes = ranks.is_first if generation.decoupled else ranks.local_rank == 0
    return for_servers(spec, folder, weights, sees_images) if writes and generation.backend != "hf" else weights


def for_servers(spec: RLJobSpec, folder: Path, weights: Weights, sees_images: bool = False) -> Weights:
    """The actor's stream for vLLM or SGLang. They know only the files' form, and load all that the config names."""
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
    untrained = {key: stored.read(key).clone() if stored else torch.zeros(shapes[key]) for key in form.names.unused}

    def as_stored() -> Iterator[tuple[str, Tensor]]:
        yield from form.convert(weights())
        yield from untrained.items()

    return as_stored


def _empty_weights(model: Any) -> dict[str, Tensor]:
    return {name: tensor.to("meta") for name, tensor in named_weights(model)}
