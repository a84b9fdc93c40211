"""A model's structure and starting weights, without ever holding the model."""

import copy
import hashlib
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from rljob_api.errors import UserError
from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.stored import StoredWeights
from rljob_worker.modeling.adapting import layers_of as layers_of
from rljob_worker.modeling.fitness import has_only_vision_class
from rljob_worker.modeling.image_fitness import sight_of
from rljob_worker.modeling.loading import (
    attention_argument,
    can_pack,
    explained,
    load_config,
    model_class,
    named_weights,
    with_head,
)
from rljob_worker.modeling.longrope import switch_of
from rljob_worker.modeling.packing import Packer
from rljob_worker.modeling.vision import recompute_tower, tower_weights
from rljob_worker.weights.names import aliases_of


def empty_model(config: Any, auto_class: Any, trust_remote_code: bool, dtype: torch.dtype = torch.float32) -> Any:
    """Without dropout. Its parameters take no memory; its buffers, which no file holds, are real."""
    attention = attention_argument(config)
    if auto_class is model_class("language") and has_only_vision_class(config):
        auto_class = model_class("language", sees_images=True)
    with init_empty_weights(include_buffers=False), no_init_weights(), torch.random.fork_rng(devices=[]):
        model = auto_class.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **attention
        )
    model.tie_weights()
    return model.eval()


def materialize(module: nn.Module, device: torch.device) -> None:
    """Gives an empty model's parameters memory. Unlike `to_empty`, it keeps ties and buffers."""
    for parameter in module.parameters():
        if parameter.is_meta:
            empty = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
            vars(empty).update(vars(parameter))
            torch.utils.swap_tensors(parameter, empty)
    module.to(device)


def seed_of(seed: int, name: str) -> int:
    """A seed for each tensor, so that it comes out the same whichever rank makes it, and in whatever order."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])


class Blueprint:
    """Every tensor goes by its Hugging Face name, and a tied one by its first."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.field = config.replica.field
        spec = config.replica.model
        self.model_config = with_head(load_config(config.folder, spec.trust_remote_code), config.head)
        if getattr(self.model_config, "quantization_config", None):
            raise UserError(f"{self.field}: its weights are quantized. Use the unquantized model.", "InvalidModel")
        self.model = self.build(torch.float32)
        self.model_config.architectures = [type(self.model).__name__]
        self.tensors: dict[str, Tensor] = dict(named_weights(self.model))
        self.aliases = aliases_of(self.model)
        self._stored = None if spec.random_weights else StoredWeights(config.folder, self.model, self.aliases)
        self._check_complete()
        sight = sight_of(self.model, config.folder) if config.sees_images else None
        self.packer = Packer(can_pack(self.model_config), switch_of(self.model_config), sight)

    def build(self, dtype: torch.dtype) -> Any:
        config = self._config
        with explained(config.folder, "architecture"):
            trusted = config.replica.model.trust_remote_code
            model = empty_model(self.model_config, model_class(config.head, config.sees_images), trusted, dtype)
        model.requires_grad_(config.replica.trained)
        if config.sees_images and not config.replica.model.freeze_vision:
            recompute_tower(model)
        else:  # also a tower that is never used, which weight decay would wear down
            for weight in tower_weights(model):
                weight.requires_grad_(False)
        return model

    def starting_weight(self, name: str) -> Tensor:
        if self._stored is None or name not in self._stored:
            # Random values would drown the first steps' rewards in PPO's advantages.
            is_value_head = self._config.head == "value" and name.startswith("score.")
            return torch.zeros(self.tensors[name].shape) if is_value_head else self._random_weight(name)
        weight, shape = self._stored.read(name), self.tensors[name].shape
        if weight.shape != shape:
            raise UserError(
                f"{self.field}: {name} is {list(weight.shape)} in its weights, but {list(shape)} by its config.json. "
                "Use files that belong together.",
                "InvalidModel",
            )
        return weight

    def _random_weight(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        module = copy.deepcopy(self.model.get_submodule(path)).to_empty(device="cpu", recurse=False)
        weight: Tensor = getattr(module, attribute).data.zero_()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed_of(self._config.seed, path))
            self.model._init_weights(module)
        return weight

    def _check_complete(self) -> None:
        """Only the head of a model that learns one may be new."""
        if self._config.head == "value" and not hasattr(self.model, "score"):
            raise UserError(f"{self.field}: an encoder cannot be a critic. Use a causal model.", "InvalidModel")
        missing = [name for name in self.tensors if self._stored is not None and name not in self._stored]
        role, head = self._config.replica.role, self._config.head
        if head != "language" and role != "reward":
            prefix = self.model.base_model_prefix
            missing = [name for name in missing if name.startswith(f"{prefix}.") and ".pooler." not in name]
        if missing:
            needed = "a trained sequence classifier" if role == "reward" else f"a whole {type(self.model).__name__}"
            raise UserError(
                f"{self.field}: its weights lack {', '.join(missing[:3])}{' and more' if missing[3:] else ''}. "
                f"Use {needed}.",
                "InvalidModel",
            )
