"""Builds the engine that a replica's backend names."""

import importlib
import logging
from typing import Any

from rljob_api.allocation import Layout
from rljob_api.backends import cannot_be_split, check_divisible
from rljob_api.errors import UserError
from rljob_worker.engines.base import Engine, EngineConfig
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.native.engine import TorchEngine
from rljob_worker.engines.stage import can_be_cut
from rljob_worker.engines.tensor_plan import tensor_plan
from rljob_worker.runtime.ranks import Ranks

_LOG = logging.getLogger(__name__)


def create_engine(config: EngineConfig, ranks: Ranks) -> Engine:
    blueprint = Blueprint(config)
    layout = config.replica.layout
    try:
        _check_layout(blueprint, layout)
    except UserError as error:
        if config.replica.trained:
            raise
        layout = Layout(data=layout.devices)
        _LOG.warning("%s It only runs forward, so it runs as %s instead.", error, layout)
    return _engine_class(config)(config, blueprint, Grid(layout, ranks))


def _check_layout(blueprint: Blueprint, layout: Layout) -> None:
    config = blueprint.model_config
    for dimension, size, possible in (
        ("m", layout.tensor, bool(tensor_plan(blueprint.model))),
        ("p", layout.pipeline, can_be_cut(config)),
    ):
        if size > 1 and not possible:
            raise UserError(cannot_be_split(blueprint.field, config.model_type, dimension), "InvalidModel")
    check_divisible(blueprint.field, layout, config.to_dict())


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
