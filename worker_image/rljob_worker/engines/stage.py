"""Cuts a transformers model down to one pipeline stage. With p at 1, the stage is the whole model."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rljob_worker.engines.base import EngineConfig
from rljob_worker.engines.blueprint import layers_of
from rljob_worker.engines.context import Slice, slice_length
from rljob_worker.engines.grid import Grid
from rljob_worker.engines.work import Work
from rljob_worker.modeling.layers import fuse_layers
from rljob_worker.modeling.network import Network

# Their configs have no pipeline plan, or one with a dropout in it.
_ALSO_CUT = ("gpt2", "gpt_neox", "granitemoe", "phi")


def can_be_cut(config: Any) -> bool:
    """Whether the model is embeddings, then layers that pass on one tensor, then a norm."""
    is_known = config.model_type in _ALSO_CUT and type(config).__module__.startswith("transformers.")
    return is_known or len(getattr(config, "base_model_pp_plan", None) or ()) == 3


def stages_of_modules(model: Any, stages: int) -> dict[str, int]:
    """The stage of each module that holds weights: embeddings first, equal runs of layers, and the rest last."""
    stack, layers = layers_of(model)
    base = f"{model.base_model_prefix}."
    parts = [(name, module) for name, module in model.named_children() if module is not model.base_model]
    parts += [(base + name, module) for name, module in model.base_model.named_children() if module is not layers]
    placed = {name: 0 if isinstance(part, nn.Embedding) else stages - 1 for name, part in parts if part.state_dict()}
    return placed | {f"{stack}.{index}": index * stages // len(layers) for index in range(len(layers))}


def recompute_in_backward(layer: nn.Module) -> None:
    # transformers' own switch works only in training mode, which would turn dropout on.
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


class Stage(nn.Module):
    """Runs the model's own forward, with stand-ins for the modules of other stages."""

    def __init__(self, model: Any, config: EngineConfig, grid: Grid, dtype: torch.dtype) -> None:
        super().__init__()
        if config.replica.backend != "mock":
            fuse_layers(model)
        self.network = Network(model, config.head, config.temperature)
        self.is_last, self._dtype, self._grid, self._head = grid.is_last_stage, dtype, grid, config.head
        self._received: list[Tensor] = []
        self._width = getattr(model.config.get_text_config(), "hidden_size", 0)
        if grid.layout.pipeline > 1:
            for name, stage in stages_of_modules(model, grid.layout.pipeline).items():
                if stage != grid.index("pipeline"):
                    received = self._received if stage < grid.index("pipeline") else []
                    model.set_submodule(name, _StandIn(model.get_submodule(name), received, dtype))
        if config.replica.trained and config.replica.model.activation_checkpointing:
            for layer in self.layers():
                recompute_in_backward(layer)

    def layers(self) -> Iterator[nn.Module]:
        return (layer for layer in layers_of(self.network.model)[1] if not isinstance(layer, _StandIn))

    def boundary(self, work: Work) -> Tensor:
        """A tensor like those that pass between stages. They have one shape, but only their used rows are computed."""
        return torch.empty(slice_length(work.most_tokens, self._grid), self._width, dtype=self._dtype, device="meta")

    def forward(self, work: Work, index: int, received: Tensor | None = None) -> Tensor:
        """Hidden states for the next stage or, from the last, the number to differentiate."""
        inputs = work.inputs(index)
        own = Slice(inputs, self._head, self._grid) if self._grid.layout.context > 1 else None
        inputs = own.inputs if own else inputs
        if received is not None:
            self._received.append(received[: inputs.tokens.numel()].unflatten(0, inputs.tokens.shape))
        try:
            if self.is_last:
                outputs = self.network(inputs, work.wants)
                return work.finish(index, own.joined(outputs) if own else outputs)
            hidden = self.network.hidden_states(inputs).flatten(0, 1)
            return torch.cat([hidden, hidden.new_zeros(len(self.boundary(work)) - len(hidden), self._width)])
        finally:
            self._received.clear()


class InTurn(nn.Module):
    """A stage as a library's schedule wants it, a function of one tensor. Each call takes the next micro-batch."""

    def __init__(self, stage: Stage, grid: Grid) -> None:
        super().__init__()
        self.stage, self._is_first = stage, grid.is_first_stage

    def start(self, work: Work, loss_factor: float = 1.0) -> Self:
        self._work, self._indices = work, iter(range(len(work)))
        self._factor = loss_factor if self.stage.is_last else None
        return self

    def forward(self, received: Tensor | None = None) -> Tensor:
        result = self.stage(self._work, next(self._indices), None if self._is_first else received)
        return result if self._factor is None else result * self._factor

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off, whatever the library asks for."""
        return self


class _StandIn(nn.Module):
    """An embedding gives zeros, an earlier layer what the previous stage sent, and a later module its input."""

    def __init__(self, original: nn.Module, received: list[Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        # A model's forward may read a layer's settings, such as its kind of attention.
        vars(self).update({name: value for name, value in vars(original).items() if not name.startswith("_")})
        vars(self).pop("forward", None)
        self._width = original.embedding_dim if isinstance(original, nn.Embedding) else None
        self._received, self._dtype = received, dtype

    def forward(self, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._width:
            return first.new_zeros(*first.shape, self._width, dtype=self._dtype)
        return self._received[0] if self._received else first
