"""What recurrent layers remember of sequences while they are generated, in a seat for each."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import DynamicCache

from rljob_worker.modeling.attention import Mixer

_PARTS = ("conv_states", "recurrent_states")


class States:
    """A layer reads and writes transformers' own cache, so nothing here knows what a state means."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.seats = 0
        self._caches: dict[int, Any] = {}  # by layer: one that has been started
        self._stored: dict[int, Any] = {}  # by layer: its states, each with a row for every seat

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors(list(self._stored.values()))

    def grow(self, seats: int) -> None:
        self.seats = seats
        self._stored = {layer: self._seated(stored) for layer, stored in self._stored.items()}

    def start(self, layer: int, mixer: Mixer, hidden: Tensor, seats: Tensor) -> Tensor:
        """Reads one whole sequence, and leaves its state in each of these seats."""
        cache = DynamicCache(config=self._config)
        output = mixer(hidden[None], cache)[0]
        if layer not in self._stored:
            self._caches[layer], self._stored[layer] = cache, self._seated(_states_in(cache, layer))
        for stored, state in zip(_tensors(self._stored[layer]), _tensors(_states_in(cache, layer)), strict=True):
            stored.index_copy_(0, seats, state.expand(len(seats), *state.shape[1:]))
        return output

    def advance(self, layer: int, mixer: Mixer, hidden: Tensor, seats: Tensor) -> Tensor:
        """Reads one more token for each seat."""
        cache = copy.copy(self._caches[layer])
        cache.layers = list(map(copy.copy, cache.layers))
        rows = tree_map_only(Tensor, lambda stored: stored.index_select(0, seats), self._stored[layer])
        vars(cache.layers[layer]).update(zip(_PARTS, rows, strict=True))
        output = mixer(hidden[:, None], cache)[:, 0]
        for stored, state in zip(_tensors(self._stored[layer]), _tensors(_states_in(cache, layer)), strict=True):
            stored.index_copy_(0, seats, state)
        return output

    def _seated(self, states: Any) -> Any:
        def padded(state: Tensor) -> Tensor:
            return torch.cat([state, state.new_zeros(self.seats - len(state), *state.shape[1:])])

        return tree_map_only(Tensor, padded, states)


def _states_in(cache: Any, layer: int) -> list[Any]:
    return [getattr(cache.layers[layer], part) for part in _PARTS]


def _tensors(states: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(states) if isinstance(leaf, Tensor)]
