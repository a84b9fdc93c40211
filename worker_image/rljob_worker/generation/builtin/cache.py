"""What is kept of the tokens that have been read, and the three kinds of pass that add to it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rljob_worker.modeling.attention import Form, Mixer, Segments, attend_in_parts
from rljob_worker.modeling.cached_attention import attend_to_cache
from rljob_worker.modeling.extents import Extents
from rljob_worker.modeling.passes import Parts
from rljob_worker.modeling.states import States


class Cache:
    def __init__(self, config: Any) -> None:
        self.slots = 0
        self.states = States(config)
        self.experts: Tensor | None = None  # [slot, layers * choices]
        self._layers: dict[int, Tensor] = {}  # [key or value, key head, slot, width]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._layers.values(), *self.states.tensors))

    def grow(self, slots: int) -> None:
        added, self.slots = slots - self.slots, slots
        for index in self._layers:
            self._layers[index] = torch.nn.functional.pad(self._layers[index], (0, 0, 0, added))
        if self.experts is not None:
            self.experts = torch.nn.functional.pad(self.experts, (0, 0, 0, added))

    def write_experts(self, slots: Tensor, chosen: Tensor) -> Tensor:
        if self.experts is None:
            self.experts = chosen.new_zeros(self.slots, chosen.shape[1])
        return self.experts.index_copy_(0, slots, chosen)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes [tokens, key heads, width], and gives all of the layer's keys and values."""
        if layer not in self._layers:
            # Zeros, since attention may multiply unread values by 0, which would not cancel a stray NaN.
            self._layers[layer] = value.new_zeros(2, key.shape[1], self.slots, key.shape[2])
        return self._layers[layer].index_copy_(2, slots, torch.stack([key, value]).transpose(1, 2))


@dataclass(frozen=True)
class Prefill:
    """Packed attention that also copies the packed tokens at `sources` to `slots`."""

    cache: Cache
    segments: Segments
    sources: Tensor
    slots: Tensor
    starts: list[list[Tensor]]  # for recurrent layers: each different sequence's places, and the seats that have it

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        self.cache.write(layer, self.slots, key[self.sources], value[self.sources])
        return self.segments.attend(layer, query, key, value, form)

    def recur(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        output = torch.empty_like(hidden)
        for path, seats in self.starts:
            output.index_copy_(0, path, self.cache.states.start(layer, mixer, hidden[path], seats))
        return output

    def note_experts(self, chosen: Tensor) -> None:
        self.cache.write_experts(self.slots, chosen[self.sources])


@dataclass(frozen=True)
class Continue:
    """Attention of sequences' last tokens, over those and the earlier ones in the cache.

    It writes before it reads, so a sequence may start with tokens that another one brings in the same pass.
    """

    cache: Cache
    slots: Tensor  # of the new tokens
    copies: Tensor  # a row of slots to fill, and a row of their sources
    seen: Tensor  # the slots of all tokens, sequence by sequence
    new_lengths: list[int]
    lengths: list[int]
    _parts: dict[int | None, Parts] = field(default_factory=dict)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        if (window := form.window) not in self._parts:
            self._parts[window] = Parts(self.new_lengths, self.lengths, True, window, value.device)
        stored = self.cache.write(layer, self.slots, key, value)
        stored.index_copy_(2, self.copies[0], stored.index_select(2, self.copies[1]))
        keys, values = stored.index_select(2, self.seen).transpose(1, 2)
        return attend_in_parts(query, keys, values, self._parts[window], form)

    def note_experts(self, chosen: Tensor) -> None:
        stored = self.cache.write_experts(self.slots, chosen)
        stored.index_copy_(0, self.copies[0], stored.index_select(0, self.copies[1]))


class Decode:
    """One new token for each row. It works everything out on the device, so that a graph can replay it."""

    def __init__(
        self, cache: Cache, size: int, positions: Tensor, shared: Tensor, pages: Tensor, seats: Tensor
    ) -> None:
        """`positions` and `shared` are columns beside `pages`, which is [rows, pages] and holds `size` tokens each."""
        self._cache, self._size, self._starts, self._positions = cache, size, pages * size, positions
        self._seats = seats
        edges = torch.arange(pages.shape[1], device=pages.device) * size
        is_shared = edges < shared
        self._firsts = torch.where(is_shared, edges, edges - -shared % size)  # the position of each page's first token
        self._counts = (torch.where(is_shared, shared, positions + 1) - self._firsts).clamp(0, size)
        last = (self._counts > 0).sum(1, keepdim=True) - 1
        self._slots = (self._starts + self._counts - 1).gather(1, last)[:, 0]
        self._extents: dict[int | None, Extents] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        if (window := form.window) not in self._extents:
            unseen = (self._positions + 1 - window - self._firsts).clamp(min=0).minimum(self._counts) if window else 0
            self._extents[window] = Extents(self._starts + unseen, self._counts - unseen, self._size)
        keys, values = self._cache.write(layer, self._slots, key, value)
        output: Tensor = attend_to_cache(query, keys, values, self._extents[window], form.scale, form.sinks)
        return output

    def recur(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        return self._cache.states.advance(layer, mixer, hidden, self._seats)

    def note_experts(self, chosen: Tensor) -> None:
        self._cache.write_experts(self._slots, chosen)
