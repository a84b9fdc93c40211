"""The generator's own copy of the actor, laid out for small batches and filled from a weight stream."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rljob_api.errors import UserError
from rljob_worker.generation.builtin.linear import Joined, Linear
from rljob_worker.modeling.lean import make_layers_lean
from rljob_worker.modeling.loading import attention_argument, can_pack, model_class, named_weights

_SPLIT_DIMENSION = {"colwise": 0, "rowwise": 1}


class GenerationModel:
    """With a tensor group, each of its ranks keeps one slice of the attention and feed-forward weights."""

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype,
        device: torch.device,
        tensor_group: dist.ProcessGroup | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.config, self.dtype, self.device = config, dtype, device
        self.packs = can_pack(config)
        with init_empty_weights(include_buffers=False):
            self.module = model_class("language").from_config(
                config, dtype=dtype, trust_remote_code=trust_remote_code, **attention_argument(config)
            )
        self.module.tie_weights()
        self.module.eval()
        # Every name under which each streamed tensor is used: more than one where weights are tied.
        uses: dict[int, list[str]] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            uses.setdefault(id(tensor), []).append(name)
        self._uses = {names[0]: names for names in uses.values()}
        self._shapes = {name: tensor.shape for name, tensor in named_weights(self.module)}
        splits = self._splits(tensor_group.size()) if tensor_group is not None else {}
        for name, layer in list(self.module.named_modules()):
            if self.packs and isinstance(layer, nn.Linear | Conv1D):
                self.module.set_submodule(name, Linear(isinstance(layer, Conv1D), splits.get(name), tensor_group))
        self._linears: list[Linear | Joined] = [layer for layer in self.module.modules() if isinstance(layer, Linear)]
        if device.type == "cpu" and dtype == torch.float32:
            make_layers_lean(self.module, join=self._join)
        for name, buffer in self.module.named_buffers():
            self._assign(name, buffer.to(device))

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.unload()
        missing = set(self._uses)
        for name, tensor in weights:
            if self._shapes.get(name) != tensor.shape:
                raise ValueError(f"the generator's model has no weight {name} of shape {tuple(tensor.shape)}")
            missing.discard(name)
            own = tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            for use in self._uses[name]:
                self._assign(use, own)
        if missing:
            raise ValueError(f"the weights lack {', '.join(sorted(missing)[:5])}")
        for linear in self._linears:
            linear.pack()

    def unload(self) -> None:
        """Frees the weights until the next `load_weights`."""
        for linear in self._linears:
            linear.unload()
        for parameter in self.module.parameters():
            parameter.data = parameter.new_empty(0)

    def _join(self, *parts: Linear) -> Joined:
        joined = Joined(parts)
        self._linears = [joined, *(linear for linear in self._linears if linear not in parts)]
        return joined

    def _assign(self, name: str, tensor: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        layer = self.module.get_submodule(path)
        if isinstance(layer, Linear):
            layer.load(attribute, tensor)
        elif isinstance(getattr(layer, attribute), nn.Parameter):
            setattr(layer, attribute, nn.Parameter(tensor, requires_grad=False))
        else:
            setattr(layer, attribute, tensor)

    def _splits(self, size: int) -> dict[str, int]:
        """The dimension along which each layer's weight is split, from the architecture's own plan."""
        plan = getattr(self.config, "base_model_tp_plan", None) or {}
        styles = {pattern.removeprefix("layers.*."): style for pattern, style in plan.items() if "*" in pattern}
        heads = getattr(self.config, "num_key_value_heads", None)
        if not self.packs or not heads or not styles or not set(styles.values()) <= _SPLIT_DIMENSION.keys():
            problem = (
                f"the built-in generator cannot split a {self.config.model_type} model. Give it m1 and a larger d."
            )
        elif heads % size or self.config.intermediate_size % size:
            problem = (
                f"generation's m{size} must divide the model's {heads} key-value heads and its feed-forward width."
            )
        else:
            return {
                name: _SPLIT_DIMENSION[style]
                for name, _ in self.module.named_modules()
                for suffix, style in styles.items()
                if name.endswith(suffix)
            }
        raise UserError(f"spec.allocation: {problem}", "InvalidSpec")
