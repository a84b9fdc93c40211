"""Two ways to get the running sequences' next logits: batched over our cache, or plainly for any architecture."""

from bisect import bisect_right
from inspect import signature
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from rljob_api.memory import CACHE_SPARE
from rljob_worker.generation.builtin.cache import Cache, Continue, Decode, Prefill
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin.pages import Pages
from rljob_worker.generation.builtin.prefixes import Prefixes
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

    def release(self, sequence: Sequence) -> None:
        """One that has ended stays in the cache if its request asks for that, until the room is needed."""

    def forget(self) -> None:
        """Drops all that is kept."""

    def known(self, group: list[Sequence]) -> int:
        """How many first tokens of a group that was just seated need no reading."""

    def prefill(self, groups: list[list[Sequence]]) -> tuple[Tensor, int]:
        """Reads groups that were just seated, in that order. It also tells how many tokens that took."""

    def decode(self, sequences: list[Sequence]) -> Tensor:
        """Reads each one's last token."""


class _Row(NamedTuple):
    tokens: Tensor
    positions: Tensor
    lasts: Tensor  # the place of each sequence's last token
    attends: Attends


class BatchedRunner:
    def __init__(self, model: GenerationModel, cache_tokens: int) -> None:
        self._model, self._pages, self._cache = model, Pages(cache_tokens), Cache()
        self._step = Replayed(model.device)
        self.seat, self.release, self.forget = self._pages.seat, self._pages.release, self._pages.kept.clear

    @property
    def cache_bytes(self) -> int:
        return self._cache.nbytes

    def room(self, group: list[Sequence]) -> int:
        longest = max(sequence.limit for sequence in (*self._pages.seats, *group))
        rows = _MOST_EXTENTS // (self._pages.needed(longest) + 1) - len(self._pages.seats)
        return min(self._pages.room(group), rows)

    def known(self, group: list[Sequence]) -> int:
        return self._pages.seats[group[0]].known

    def prefill(self, groups: list[list[Sequence]]) -> tuple[Tensor, int]:
        self._make_room()
        lay = self._lay_out_rest if any(map(self.known, groups)) else self._lay_out_whole
        tokens, positions, lasts, attends = lay(groups)
        tokens, positions, lasts = self._upload(tokens, positions, lasts)
        return self._model.logits(self._hidden(tokens, positions, attends)[lasts]), tokens.numel()

    def decode(self, sequences: list[Sequence]) -> Tensor:
        seats, filled = self._pages.seats, self._pages.filled
        rows = [[s.tokens[-1], len(s.tokens) - 1, seats[s].shared, *filled(s)] for s in sequences]
        height, width = self._step.rounded(len(rows), 16), 3 + self._step.rounded(max(map(len, rows)) - 3, 4)
        # A row of zeros reads and writes the first slot of page 0.
        table = [row + [0] * (width - len(row)) for row in rows] + [[0] * width] * (height - len(rows))
        return self._model.logits(self._step(self._read_last_tokens, torch.tensor(table))[: len(rows)])

    def _lay_out_whole(self, groups: list[list[Sequence]]) -> _Row:
        sequences = [sequence for group in groups for sequence in group]
        tokens, positions, segments, paths = lay_out([torch.tensor(sequence.tokens) for sequence in sequences])
        # A group's first sequence writes the pages that they all share.
        skips = [self._pages.seats[sequence].known for sequence in sequences]
        sources = torch.cat([path[skip:] for path, skip in zip(paths, skips, strict=True)])
        slots = torch.cat([self._pages.slots(s)[skip:] for s, skip in zip(sequences, skips, strict=True)])
        attends = Prefill(self._cache, segments, *self._upload(sources, slots))
        return _Row(tokens, positions, torch.stack([path[-1] for path in paths]), attends)

    def _lay_out_rest(self, groups: list[list[Sequence]]) -> _Row:
        tokens: list[int] = []
        lasts, positions, slots, seen = [], [], [], []
        for group in groups:
            offset = len(tokens) - self.known(group)  # from a position of its first sequence to the place in the row
            for sequence in group:
                known, length = self._pages.seats[sequence].known, len(sequence.tokens)
                if known == length:
                    lasts.append(offset + length - 1)
                    continue
                tokens += sequence.tokens[known:]
                lasts.append(len(tokens) - 1)
                positions.append(torch.arange(known, length))
                seen.append(self._pages.slots(sequence))
                slots.append(seen[-1][known:])
        copies = self._pages.take_copies([group[0] for group in groups])
        pairs = torch.tensor([list(copies), list(copies.values())], dtype=torch.long)
        written, pairs, read = self._upload(torch.cat(slots), pairs, torch.cat(seen))
        attends = Continue(self._cache, written, pairs, read, list(map(len, slots)), list(map(len, seen)))
        return _Row(torch.tensor([tokens]), torch.cat(positions)[None], torch.tensor(lasts), attends)

    def _upload(self, *tensors: Tensor) -> list[Tensor]:
        return [upload(tensor, self._model.device) for tensor in tensors]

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


class _Past(NamedTuple):
    length: int = 0
    cache: Any = None


class PlainRunner:
    """One sequence at a time, through the model's own attention and cache. A kept cache serves one later request."""

    def __init__(self, model: GenerationModel, cache_tokens: int) -> None:
        self._model, self._cache_tokens, self._switch = model, cache_tokens, switch_of(model.config)
        self._pasts: dict[Sequence, _Past] = {}
        self._kept = Prefixes[_Past]()
        self.forget = self._kept.clear
        # Older transformers, and models with code of their own, have the other name.
        self._cache_name = "cache" if "cache" in signature(model.module.forward).parameters else "past_key_values"

    @property
    def cache_bytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for past in self._kept for layer in past.cache.layers)

    def room(self, group: list[Sequence]) -> int:
        return bisect_right(list(accumulate(sequence.limit for sequence in group)), self._left())

    def seat(self, group: list[Sequence]) -> None:
        for sequence in group:
            self._pasts[sequence] = self._kept.take(sequence.tokens[:-1]) or _Past()
        while self._kept and sum(past.length for past in self._kept) > self._left():
            self._kept.drop_oldest()

    def release(self, sequence: Sequence) -> None:
        past = self._pasts.pop(sequence)
        if sequence.request.keep and sequence.ended and _takes_many_tokens(past.cache):
            self._kept.add(sequence.tokens[:-1], past)

    def known(self, group: list[Sequence]) -> int:
        return min(self._past(sequence).length for sequence in group)

    def prefill(self, groups: list[list[Sequence]]) -> tuple[Tensor, int]:
        sequences = [sequence for group in groups for sequence in group]
        count = sum(len(sequence.tokens) - self._past(sequence).length for sequence in sequences)
        return self.decode(sequences), count

    def decode(self, sequences: list[Sequence]) -> Tensor:
        return torch.stack([self._read(sequence) for sequence in sequences])

    def _left(self) -> int:
        return self._cache_tokens - sum(sequence.limit for sequence in self._pasts)

    def _past(self, sequence: Sequence) -> _Past:
        past = self._pasts[sequence]
        # Past its switch, a longrope model encodes the earlier positions differently too.
        switches = self._switch is not None and past.length <= self._switch < len(sequence.tokens)
        return _Past() if switches or past.cache is None else past

    def _read(self, sequence: Sequence) -> Tensor:
        length, cache = self._past(sequence)
        tokens = upload(torch.tensor([sequence.tokens[length:]]), self._model.device)
        output = self._model.module(tokens, use_cache=True, **{self._cache_name: cache})
        self._pasts[sequence] = _Past(len(sequence.tokens), getattr(output, self._cache_name))
        logits: Tensor = output.logits[0, -1].float()
        return logits


def _takes_many_tokens(cache: Any) -> bool:
    """Whether it is plain keys and values. A recurrent layer may go on from its state only one token at a time."""
    plain = DynamicLayer, DynamicSlidingWindowLayer
    return type(cache) is DynamicCache and all(type(layer) in plain and layer.is_initialized for layer in cache.layers)
