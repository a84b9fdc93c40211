"""The generator's own copy of the actor, laid out for small batches and filled from a weight stream."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rljob_api.errors import UserError
from rljob_worker.engines.tensor_plan import Split, tensor_plan
from rljob_worker.generation.builtin.experts import MATRICES, PackedExperts
from rljob_worker.generation.builtin.linear import ADAPTER_SIDES, Linear
from rljob_worker.modeling.adapting import adapt, expert_blocks_in, language_part, layers_of, mixers_in
from rljob_worker.modeling.fitness import fitness_of, has_only_vision_class
from rljob_worker.modeling.head import logit_scale
from rljob_worker.modeling.image_fitness import sight_of
from rljob_worker.modeling.layers import Projections, fuse_layers
from rljob_worker.modeling.leaves import check_leaves
from rljob_worker.modeling.loading import attention_argument, can_pack, model_class, named_weights
from rljob_worker.modeling.longrope import switch_of
from rljob_worker.modeling.wide_product import wide_product


class GenerationModel:
    """With a tensor group, each of its ranks keeps one slice of the attention and feed-forward weights."""

    def __init__(
        self,
        config: Any,
        dtype: torch.dtype,
        device: torch.device,
        tensor_group: dist.ProcessGroup | None = None,
        trust_remote_code: bool = False,
        processor_in: Path | None = None,
    ) -> None:
        """With a folder that has its processor, the model sees images."""
        self.config, self.dtype, self.device, self._group = config, dtype, device, tensor_group
        self.packs = can_pack(config)
        check_leaves(device, dtype)
        attention = attention_argument(config)
        with init_empty_weights(include_buffers=False):
            self.module = model_class(
                "language", processor_in is not None or has_only_vision_class(config)
            ).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code, **attention)
        self.module.tie_weights()
        self.module.eval()
        self.sight = sight_of(self.module, processor_in) if processor_in else None
        self.switch, self.routes = switch_of(config), fitness_of(config).routes
        self.recurs = bool(mixers_in(layers_of(self.module)[1]))
        self._scale = logit_scale(config)
        if self.packs:
            adapt(self.module)
        # Every name under which each streamed tensor is used: more than one where weights are tied.
        uses: dict[int, list[str]] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            uses.setdefault(id(tensor), []).append(name)
        self._uses = {names[0]: names for names in uses.values()}
        self._shapes = {name: tensor.shape for name, tensor in named_weights(self.module)}
        self._splits = self._plan(tensor_group.size()) if tensor_group is not None else {}
        often_used = {*language_part(self.module).modules(), self.module.get_output_embeddings()}
        named = self.module.named_modules()
        self._unreplaced = {m: name for name, m in named if type(m) in (nn.Linear, Conv1D) and m in often_used}
        self._places: dict[str, tuple[Linear, int]] = {}  # by the name of the layer that it stands for
        fuse_layers(self.module, join=self._join)
        for layer in list(self._unreplaced) if self.packs else ():
            self._replace(layer)
        like = torch.empty(0, dtype=dtype, device=device)
        experts = [block.experts for block in expert_blocks_in(self.module) if self.packs]
        self._experts = {module: PackedExperts(module) for module in experts if PackedExperts.suits(module, like)}
        self._linears = list(dict.fromkeys(linear for linear, _ in self._places.values()))
        for name, buffer in self.module.named_buffers():
            path, _, attribute = name.rpartition(".")
            setattr(self.module.get_submodule(path), attribute, buffer.to(device))

    @property
    def nbytes(self) -> int:
        tensors = *self.module.parameters(), *(linear.matrix for linear in self._linears)
        count = sum(tensor.numel() for tensor in tensors) + sum(each.size for each in self._experts.values())
        return count * self.dtype.itemsize

    def logits(self, hidden: Tensor) -> Tensor:
        layer = self.module.get_output_embeddings()
        hidden = hidden if self._scale == 1 else hidden * self._scale  # rounded as the trainer rounds it
        if self.dtype == torch.float32:
            return cast(Tensor, layer(hidden))
        logits: Tensor = wide_product(hidden, layer.matrix)
        return logits if layer.bias is None else logits + layer.bias

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Until an `unload`, every weight on a GPU keeps its address."""
        for linear in self._linears:
            linear.make_room(self.dtype, self.device)
        missing = set(self._uses)
        for name, tensor in weights:
            layer, _, side = name.rpartition(".")
            if self._shapes.get(name) != tensor.shape and not (layer in self._places and side in ADAPTER_SIDES):
                raise ValueError(f"the generator's model has no weight {name} of shape {tuple(tensor.shape)}")
            missing.discard(name)
            self._assign(self._uses.get(name, [name]), tensor)
        if missing:
            raise ValueError(f"the weights lack {', '.join(sorted(missing)[:5])}")
        for linear in self._linears:
            linear.pack()

    def unload(self) -> None:
        """Frees the weights until the next `load_weights`, but for a CPU's experts that fit in 16 bits."""
        for linear in self._linears:
            linear.unload()
        for experts in self._experts.values():
            experts.unload()
        for parameter in self.module.parameters():
            parameter.data = parameter.new_empty(0)

    def _join(self, block: nn.Module, *names: str) -> Projections:
        return self._replace(*map(block.get_submodule, names)).apart

    def _replace(self, *layers: Any) -> Linear:
        names = [self._unreplaced.pop(layer) for layer in layers]
        linear = Linear(layers, self._splits.get(names[0]), self._group)
        for index, name in enumerate(names):
            self.module.set_submodule(name, linear)
            self._places[name] = linear, index
        return linear

    def _assign(self, names: list[str], tensor: Tensor) -> None:
        own = None
        for path, _, attribute in (name.rpartition(".") for name in names):
            if path in self._places:
                linear, index = self._places[path]
                linear.load(index, attribute, tensor)
                continue
            layer = self.module.get_submodule(path)
            if layer in self._experts and attribute in MATRICES:
                self._experts[layer].load(attribute, tensor)
                continue
            held = getattr(layer, attribute)
            if own is None:
                has_room = held.shape == tensor.shape and not held.is_meta
                dtype = self.dtype if isinstance(held, nn.Parameter) else held.dtype
                own = held.copy_(tensor) if has_room else tensor.to(self.device, dtype, copy=True)
                own = nn.Parameter(own, requires_grad=False) if isinstance(held, nn.Parameter) else own
            setattr(layer, attribute, own)

    def _plan(self, size: int) -> dict[str, Split]:
        """As the trainer splits it. What every rank holds whole needs nothing done here."""
        plan: dict[str, Split] = {name: split for name, split in tensor_plan(self.module).items() if split != "shared"}
        if not self.packs or not plan or self.sight:
            problem = (
                f"the built-in generator cannot split a {self.config.model_type} model. Give it m1 and a larger d."
            )
        elif (
            heads := _key_heads(self.config.get_text_config())
        ) % size or self.config.get_text_config().intermediate_size % size:
            problem = (
                f"generation's m{size} must divide the model's {heads} key-value heads and its feed-forward width."
            )
        else:
            return plan
        raise UserError(f"spec.allocation: {problem}", "InvalidSpec")


def _key_heads(config: Any) -> int:
    heads: int = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return heads
