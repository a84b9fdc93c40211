"""Writes the trained actor as the model that went in: its tensors under its names, its config and its other files."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rljob_api.model_fit import check_stop_tokens, unreachable_tokens
from rljob_api.spec import RLJobSpec
from rljob_worker.engines.blueprint import empty_model
from rljob_worker.engines.stored import StoredTensors
from rljob_worker.modeling.loading import is_classifier, load_config, model_class, named_weights, with_head
from rljob_worker.modeling.outputs import Head
from rljob_worker.weights.files import CODE_FILES, GENERATION_CONFIG, PROCESSOR_FILES
from rljob_worker.weights.names import Conversion, Names, aliases_of
from rljob_worker.weights.shards import write_shards


class Exporter:
    """It takes all that it needs from the input now, since that folder may be replaced while the job trains."""

    def __init__(
        self,
        spec: RLJobSpec,
        folder: Path,
        tokenizer: Any,
        end_tokens: Collection[int],
        warn: Callable[[str], None],
        sees_images: bool = False,
    ) -> None:
        actor = spec.models.actor
        head: Head = "score" if spec.algorithm.name == "rewardModel" else "language"
        self._tokenizer, self._warn = tokenizer, warn
        config = with_head(load_config(folder, actor.trust_remote_code), head)
        self._model = empty_model(config, model_class(head, sees_images), actor.trust_remote_code)
        self._empty = {name: tensor.to("meta") for name, tensor in named_weights(self._model)}

        stored = None if actor.random_weights else StoredTensors(folder)
        shapes = stored.shapes if stored else self._shapes_as_transformers_saves()
        self._names = Names(shapes, self._model, aliases_of(self._model))
        self._keep_fused_what_cannot_be_split(shapes)
        # With another head it is another class, which has no place for the old head or for what that one left aside.
        same_class = is_classifier(config) == (head == "score")
        # Such as a vision tower. Copies, since a mapped file can change.
        self._untrained = {key: stored.read(key).clone() for key in self._names.unused if stored and same_class}
        self._config = config if stored else self._model.config
        if not (stored and same_class and config.architectures):
            self._config.architectures = [type(self._model).__name__]
        if stored:
            self._check_ties(stored)

        patterns = [GENERATION_CONFIG, PROCESSOR_FILES, *([CODE_FILES] if getattr(config, "auto_map", None) else [])]
        self._files = {file.name: file.read_bytes() for pattern in patterns for file in folder.glob(pattern)}
        unreachable = unreachable_tokens(end_tokens, config.to_dict())
        self._add_end_tokens(set(end_tokens) - unreachable)
        for warning in check_stop_tokens(spec, config.to_dict()):
            warn(warning)
        if spec.sampling.stop:
            # transformers' `stop_strings` would make every `generate` fail that is not given the tokenizer.
            warn("spec.sampling.stop: the result does not stop at these by itself. Pass them when you generate.")

    def write(self, target: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        """`weights` is an engine's stream."""
        stream = iter(weights)
        first = next(stream)
        # The config may still name the original's type, and loading in that would round the training away.
        for config in (self._config, self._config.get_text_config()):
            config.dtype = first[1].dtype
        for name, content in self._files.items():
            (target / name).write_bytes(content)
        self._tokenizer.save_pretrained(target)
        self._config.save_pretrained(target)
        write_shards(chain(self._as_stored(chain([first], stream)), self._untrained.items()), target)

    def _as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[str, Tensor] = {}
        for name, tensor in weights:
            conversion = self._names.converted.get(name)
            if conversion is None:
                yield from ((key, tensor) for key in self._names.plain.get(name, [name]))
                continue
            waiting[name] = tensor.to("cpu", copy=True)  # an engine may reuse the memory for its next tensor
            if all(each in waiting for each in conversion.names):
                parts = {each: waiting.pop(each) for each in conversion.names}
                yield from conversion.revert(parts, self._model).items()

    def _shapes_as_transformers_saves(self) -> dict[str, torch.Size]:
        return {key: tensor.shape for key, tensor in revert_weight_conversion(self._model, dict(self._empty)).items()}

    def _keep_fused_what_cannot_be_split(self, shapes: dict[str, torch.Size]) -> None:
        """Tried on empty tensors, so that the export cannot fail on it after all the training."""
        failed = [each for each in dict.fromkeys(self._names.converted.values()) if not self._reverts(each, shapes)]
        for name in (name for conversion in failed for name in conversion.names):
            del self._names.converted[name]
        if failed:
            self._warn(
                f"spec.models.actor: transformers cannot give {failed[0].names[0]} and its like their stored form "
                "back, so the result has them under those names. Loaders other than transformers may not read it."
            )

    def _reverts(self, conversion: Conversion, shapes: dict[str, torch.Size]) -> bool:
        try:
            made = conversion.revert(self._empty, self._model)
        except (KeyError, ValueError, RuntimeError, AttributeError):
            return False
        return all(tensor.shape == shapes[key] for key, tensor in made.items())

    def _check_ties(self, stored: StoredTensors) -> None:
        for first, *others in self._names.plain.values():
            for other in others:
                if not torch.equal(stored.read(first), stored.read(other)):
                    self._warn(
                        f"spec.models.actor: its config.json ties {other} to {first}, but its weights differ. "
                        f"{first} is used for both. To keep them apart, set tie_word_embeddings to false there."
                    )

    def _add_end_tokens(self, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            return
        derived = transformers.GenerationConfig.from_model_config(self._config).to_json_string()
        settings = json.loads(self._files.get(GENERATION_CONFIG, derived))
        named = settings.get("eos_token_id")
        known = named if isinstance(named, list) else [] if named is None else [named]
        if added := sorted(set(end_tokens) - set(known)):
            self._files[GENERATION_CONFIG] = json.dumps(settings | {"eos_token_id": known + added}, indent=2).encode()
