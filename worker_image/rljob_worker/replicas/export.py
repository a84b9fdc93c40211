"""Writes the trained actor as the model that went in: its tensors under its names, its config and its other files."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from rljob_api.model_fit import check_stop_tokens, unreachable_tokens
from rljob_api.plan import make_plan
from rljob_api.spec import RLJobSpec
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.blueprint import Blueprint, empty_model
from rljob_worker.engines.stored import StoredTensors
from rljob_worker.modeling.loading import is_classifier, load_config, model_class, with_head
from rljob_worker.modeling.outputs import Head
from rljob_worker.output.card import CARD
from rljob_worker.output.origin import Origin
from rljob_worker.replicas.adapter_files import write_adapters
from rljob_worker.replicas.stored_form import StoredForm, shapes_as_transformers_saves
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.collector import Collector
from rljob_worker.weights.files import CODE_FILES, GENERATION_CONFIG, PROCESSOR_FILES
from rljob_worker.weights.inventory import Inventory
from rljob_worker.weights.pieces import Piece


def actor_blueprint(spec: RLJobSpec, folder: Path, sees_images: bool, is_trained_model: bool = False) -> Blueprint:
    """The actor's tensors as its engine names them, to be read from a folder: its base, or a model that it became."""
    replica = make_plan(spec).replicas[0]
    if is_trained_model:
        replica = replace(replica, model=replica.model.model_copy(update={"random_weights": False}))
    return Blueprint(EngineConfig(replica, folder, _head_of(spec), 0, spec.seed, sees_images=sees_images))


def _head_of(spec: RLJobSpec) -> Head:
    return "score" if spec.algorithm.name == "rewardModel" else "language"


class Exporter:
    """It takes all that it needs from the input now, since that folder may be replaced while the job trains."""

    def __init__(
        self,
        spec: RLJobSpec,
        folder: Path,
        tokenizer: Any,
        end_tokens: Collection[int],
        warn: Callable[[str], None],
        ranks: Ranks,
        sees_images: bool = False,
    ) -> None:
        actor, head = spec.models.actor, _head_of(spec)
        self._spec, self._tokenizer, self._warn, self._ranks = spec, tokenizer, warn, ranks
        config = with_head(load_config(folder, actor.trust_remote_code), head)
        self._model = empty_model(config, model_class(head, sees_images), actor.trust_remote_code)

        stored = None if actor.random_weights else StoredTensors(folder)
        self._form = StoredForm(self._model, stored.shapes if stored else shapes_as_transformers_saves(self._model))
        if self._form.left_fused:
            warn(
                f"spec.models.actor: transformers cannot give {self._form.left_fused[0]} and its like their stored "
                "form back, so the result has them under those names. Loaders other than transformers may not read it."
            )
        # With another head it is another class, which has no place for the old head or for what that one left aside.
        same_class = is_classifier(config) == (head == "score")
        # Such as a vision tower. Copies, since a mapped file can change.
        unused = self._form.names.unused if same_class and ranks.is_first else ()
        self._untrained = {key: stored.read(key).clone() for key in unused if stored}
        self._config = config if stored else self._model.config
        if not (stored and same_class and config.architectures):
            self._config.architectures = [type(self._model).__name__]
        if stored and ranks.is_first:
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

    def write(self, target: Path | None, pieces: Callable[..., Iterator[list[Piece]]], card: str = "") -> None:
        """A collective, in which only the first rank has a target. `pieces` is an engine's."""
        cuts = self._form.cuts()

        def as_stored() -> Iterator[list[Piece]]:
            yield from self._form.convert_pieces(pieces(cuts, exact=True))
            yield [Piece.of(*each) for each in self._untrained.items()]

        # In float32, the tensors that were not trained keep the type that they came in.
        dtype = None if self._spec.export.dtype == "float32" else getattr(torch, self._spec.export.dtype)
        collector = Collector(as_stored, dtype, self._ranks, remembers=False)
        collector.write_whole(target)
        if target is None:
            return
        # The config may still name the original's type, and loading in that would round the training away.
        for config in (self._config, self._config.get_text_config()):
            config.dtype = collector.first_type
        self._config.save_pretrained(target)
        self._complete(target, card)

    def write_adapters(self, target: Path | None, pieces: list[Piece], origin: Origin, card: str) -> None:
        """A collective like `write`."""
        write_adapters(target, pieces, self._model, self._spec, origin, self._ranks)
        if target:
            self._complete(target, card)

    def _complete(self, target: Path, card: str) -> None:
        for name, content in (self._files | ({CARD: card.encode()} if card else {})).items():
            (target / name).write_bytes(content)
        self._tokenizer.save_pretrained(target)
        Inventory.of(target).write(target)

    def _check_ties(self, stored: StoredTensors) -> None:
        for first, *others in self._form.names.plain.values():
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
