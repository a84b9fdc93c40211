"""Two ways to get the running sequences' next logits: batched over our cache, or plainly for any architecture."""

from bisect import bisect_right
from inspect import signature
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from rljob_api.memory import CACHE_SPARE
from rljob_worker.generation.builtin.cache import Cache, Decode, Prefill
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin.pages import Pages
from rljob_worker.generation.builtin.sequence import Sequence
from rljob_worker.modeling.attention import Attends
from rljob_worker.modeling.cuda.graphs import Replayed
from rljob_worker.modeling.longrope import switch_of
from rljob_worker.modeling.packing import lay_out
from rljob_worker.runtime.devices import upload

_MOST_EXTENTS = 16000  # rows times pages; rounded up, they stay under the 65,535 runs that the GPU's kernel takes


class Runner(Protocol):
    @property
    def cache_bytes(self) -> int:
        """What it holds even while nothing runs."""

    def room(self, group: list[Sequence]) -> int:
        """How many of the group's first sequences can start beside those that have."""

    def seat(self, group: list[Sequence]) -> None: ...

    def release(self, sequence: Sequence) -> None: ...

    def prefill(self, groups: list[list[Sequence]]) -> Tensor:
        """Reads groups that were just seated."""

    def decode(self, sequences: list[Sequence]) -> Tensor:
        """Reads each one's last token."""


class BatchedRunner:
    def __init__(self, model: GenerationModel, cache_tokens: int) -> None:
        self._model, self._pages, self._cache = model, Pages(cache_tokens), Cache()
        self._step = Replayed(model.device)
        self.seat, self.release = self._pages.seat, self._pages.release

    @property
    def cache_bytes(self) -> int:
        return self._cache.nbytes

    def room(self, group: list[Sequence]) -> int:
        longest = max(sequence.limit for sequence in (*self._pages.seats, *group))
        rows = _MOST_EXTENTS // (self._pages.needed(longest) + 1) - len(self._pages.seats)
        return min(self._pages.room(group), rows)

    def prefill(self, groups: list[list[Sequence]]) -> Tensor:
        self._make_room()
        sequences = [sequence for group in groups for sequence in group]
        tokens, positions, segments, paths = lay_out([torch.tensor(sequence.tokens) for sequence in sequences])
        # A group's first sequence writes the pages that they all share.
        skips = [self._pages.seats[s].shared if index else 0 for group in groups for index, s in enumerate(group)]
        sources = torch.cat([path[skip:] for path, skip in zip(paths, skips, strict=True)])
        slots = torch.cat([self._pages.slots(s)[skip:] for s, skip in zip(sequences, skips, strict=True)])
        inputs = tokens, positions, sources, slots, torch.stack([path[-1] for path in paths])
        tokens, positions, sources, slots, lasts = (upload(tensor, self._model.device) for tensor in inputs)
        hidden = self._hidden(tokens, positions, Prefill(self._cache, segments, sources, slots))
        return self._model.logits(hidden[lasts])

    def decode(self, sequences: list[Sequence]) -> Tensor:
        seats, filled = self._pages.seats, self._pages.filled
        rows = [[s.tokens[-1], len(s.tokens) - 1, seats[s].shared, *filled(s)] for s in sequences]
        height, width = self._step.rounded(len(rows), 16), 3 + self._step.rounded(max(map(len, rows)) - 3, 4)
        # A row of zeros reads and writes the first slot of page 0.
        table = [row + [0] * (width - len(row)) for row in rows] + [[0] * width] * (height - len(rows))
        return self._model.logits(self._step(self._read_last_tokens, torch.tensor(table))[: len(rows)])

    def _read_last_tokens(self, table: Tensor) -> Tensor:
        tokens, positions, shared, pages = table.split([1, 1, 1, table.shape[1] - 3], 1)
        return self._hidden(tokens.T, positions.T, Decode(self._cache, self._pages.size, positions, shared, pages))

    def _hidden(self, tokens: Tensor, positions: Tensor, attends: Attends) -> Tensor:
        body = self._model.module.base_model
        hidden: Tensor = body(tokens, position_ids=positions, segments=attends, use_cache=False).last_hidden_state
        return hidden[0]

    def _make_room(self) -> None:
        pages = self._pages
        if (pages.highest + 1) * pages.size > self._cache.slots:
            self._step.forget()
            self._cache.grow(
                (max(pages.highest, min(int(pages.highest * CACHE_SPARE), pages.allowed)) + 1) * pages.size
            )


class PlainRunner:
    """One sequence at a time, through the model's own attention and cache."""

    cache_bytes = 0

    def __init__(self, model: GenerationModel, cache_tokens: int) -> None:
        self._model, self._cache_tokens, self._switch = model, cache_tokens, switch_of(model.config)
        self._caches: dict[Sequence, Any] = {}
        # Older transformers, and models with code of their own, have the other name.
        self._cache_name = "cache" if "cache" in signature(model.module.forward).parameters else "past_key_values"

    def room(self, group: list[Sequence]) -> int:
        left = self._cache_tokens - sum(sequence.limit for sequence in self._caches)
        return bisect_right(list(accumulate(sequence.limit for sequence in group)), left)

    def seat(self, group: list[Sequence]) -> None:
        self._caches |= dict.fromkeys(group)

    def release(self, sequence: Sequence) -> None:
        del self._caches[sequence]

    def prefill(self, groups: list[list[Sequence]]) -> Tensor:
        return self.decode([sequence for group in groups for sequence in group])

    def decode(self, sequences: list[Sequence]) -> Tensor:
        return torch.stack([self._read(sequence) for sequence in sequences])

    def _read(self, sequence: Sequence) -> Tensor:
        # Past its switch, a longrope model encodes the earlier positions differently too.
        cache = None if len(sequence.tokens) - 1 == self._switch else self._caches[sequence]
        tokens = upload(torch.tensor([sequence.tokens if cache is None else sequence.tokens[-1:]]), self._model.device)
        output = self._model.module(tokens, use_cache=True, **{self._cache_name: cache})
        self._caches[sequence] = getattr(output, self._cache_name)
        logits: Tensor = output.logits[0, -1].float()
        return logits
