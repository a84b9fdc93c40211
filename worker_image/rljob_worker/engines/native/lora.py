"""Low-rank adapters, through peft."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rljob_api.errors import ManifestError, suggest
from rljob_api.spec.models import LoraSpec
from rljob_worker.engines.blueprint import seed_of
from rljob_worker.modeling.adapting import expert_blocks_in, layers_of


class Adapters:
    """Adds adapters to an empty model, and freezes the rest of it but for a value or score head."""

    def __init__(self, model: Any, spec: LoraSpec, field: str, trains_head: bool) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # takes seconds, which only LoRA jobs should pay

        targets = _targets(model, spec, field)
        transposed = isinstance(model.get_submodule(targets[0]), Conv1D)
        config = LoraConfig(r=spec.rank, lora_alpha=spec.alpha, target_modules=targets, fan_in_fan_out=transposed)
        with torch.random.fork_rng(devices=[]):
            inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        for name, parameter in model.named_parameters():
            if trains_head and not name.startswith(f"{model.base_model_prefix}."):
                parameter.requires_grad_()
        self.layers = {name: model.get_submodule(name) for name in targets}
        self._scale, self._transposed = spec.alpha / spec.rank, transposed

    def names_on(self, weight_name: str) -> tuple[str, ...]:
        """The names of the two adapter matrices on a weight, if it has them."""
        layer, _, attribute = weight_name.rpartition(".")
        adapted = layer in self.layers and attribute == "weight"
        return tuple(f"{layer}.lora_{side}.default.weight" for side in "AB") if adapted else ()

    def merged(self, name: str, weight: Tensor, read: Callable[[str], Tensor]) -> Tensor:
        if not self.names_on(name):
            return weight
        down, up = map(read, self.names_on(name))
        change = up @ down * self._scale
        return weight + (change.T if self._transposed else change)

    def factors(self, name: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """`up @ down` has the weight's shape, also where that is transposed."""
        down, up = map(read, self.names_on(name))
        up = up * self._scale
        return {"down": up.T, "up": down.T} if self._transposed else {"down": down, "up": up}

    def apart(self, names: Iterable[str], read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each weight, and after it the two matrices whose product is what its adapter adds."""
        for name in names:
            yield name, read(name)
            if self.names_on(name):
                layer, (down, up) = name.removesuffix(".weight"), map(read, self.names_on(name))
                yield from ((f"{layer}.down", down), (f"{layer}.up", up * self._scale))

    @contextmanager
    def off(self) -> Iterator[None]:
        # peft's own switch also changes requires_grad, which FSDP reads once and then trusts.
        for layer in self.layers.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer._disable_adapters = False


def starting_adapter(name: str, shape: torch.Size, seed: int) -> Tensor:
    """As peft draws them: one side uniform and the other zero, so that the model starts unchanged."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed_of(seed, name)))


def _targets(model: Any, spec: LoraSpec, field: str) -> list[str]:
    stack, layers = layers_of(model)
    linear = [name for name, module in layers.named_modules(prefix=stack) if isinstance(module, nn.Linear | Conv1D)]
    for wanted in spec.target_modules or ():
        if not any(f".{name}".endswith(f".{wanted}") for name in linear):
            choices = dict.fromkeys(name.rpartition(".")[2] for name in linear)
            note = ", and routed experts take no adapters" if expert_blocks_in(model) else ""
            raise ManifestError(
                f"{field}.lora.targetModules: its layers have no linear `{wanted}`{note}. {suggest(wanted, choices)}"
            )
    endings = tuple(f".{wanted}" for wanted in spec.target_modules or ()) or ""
    return [name for name in linear if f".{name}".endswith(endings)]
