"""Builds the engine that a replica's backend names."""

import importlib
import logging
from typing import Any

from rljob_api.allocation import Layout
from rljob_api.backends import check_divisible, check_splits, instead
from rljob_api.errors import ManifestError, UserError
from rljob_worker.engines.base import Engine, EngineConfig
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.native.engine import TorchEngine
from rljob_worker.engines.native.experts import experts_of
from rljob_worker.engines.stage import can_be_cut
from rljob_worker.engines.tensor_plan import tensor_plan
from rljob_worker.modeling.fitness import fitness_of
from rljob_worker.runtime.ranks import Ranks

_LOG = logging.getLogger(__name__)


def create_engine(config: EngineConfig, ranks: Ranks) -> Engine:
    blueprint = Blueprint(config)
    _check_settings(config, blueprint)
    layout = config.replica.layout
    if not config.replica.trained and not experts_of(blueprint.model):
        layout = layout.with_sizes(expert=1)  # such as a dense reward model beside a mixture
    try:
        _check_layout(config, blueprint, layout)
    except UserError as error:
        if config.replica.trained:
            raise
        layout = Layout(data=layout.devices)
        _LOG.warning("%s It only runs forward, so it runs as %s instead.", error, layout)
    return _engine_class(config)(config, blueprint, Grid(layout, ranks))


def _check_settings(config: EngineConfig, blueprint: Blueprint) -> None:
    """`rljob plan` says the same, but only of a model whose config it has at hand."""
    spec, model_config = config.replica.model, blueprint.model_config
    field, kind = blueprint.field, model_config.model_type
    if spec.freeze_vision and not hasattr(model_config, "vision_config"):
        raise ManifestError(f"{field}.freezeVision: a {kind} model has no vision tower. Remove it.")
    if spec.balancing_coefficient and not fitness_of(model_config).routes:
        problem = f"this {kind} model has no experts, or none whose choice can be followed"
        raise ManifestError(f"{field}.balancingCoefficient: {problem}. Remove it.")


def _check_layout(config: EngineConfig, blueprint: Blueprint, layout: Layout) -> None:
    model, settings = blueprint.model, blueprint.model_config.to_dict()
    if config.sees_images and layout.context > 1:
        fix = instead(layout.with_sizes(context=1), settings)
        raise UserError(f"{blueprint.field}: rows with images cannot be split by c. {fix}", "InvalidModel")
    splits = {
        "m": bool(tensor_plan(model)),
        "p": can_be_cut(blueprint.model_config),
        "c": blueprint.packer.packs,
        "e": bool(experts_of(model)),
    }
    try:
        check_splits(blueprint.field, layout, settings, [letter for letter, possible in splits.items() if possible])
    except UserError as error:
        raise UserError(str(error), "InvalidModel") from None
    check_divisible(blueprint.field, layout, settings)


def _engine_class(config: EngineConfig) -> Any:
    backend = config.replica.backend
    if backend not in ("deepspeed", "megatron"):
        return TorchEngine
    try:
        module = importlib.import_module(f"rljob_worker.engines.{backend}.engine")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != backend:
            raise
        raise UserError(
            f"{config.replica.field}.backend: {backend} is not installed. "
            f"Install rljob[{backend}], or use a worker image that has it.",
            "MissingBackend",
        ) from None
    return module.DeepSpeedEngine if backend == "deepspeed" else module.MegatronEngine
