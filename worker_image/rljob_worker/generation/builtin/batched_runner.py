"""Generation for an architecture that can be packed: all running sequences at once, over our own cache."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rljob_api.memory import CACHE_SPARE
from rljob_worker.generation.builtin.cache import Cache, Continue, Decode, Prefill
from rljob_worker.generation.builtin.model import GenerationModel
from rljob_worker.generation.builtin.pages import Pages
from rljob_worker.generation.builtin.sequence import Sequence
from rljob_worker.modeling.cuda.graphs import Replayed
from rljob_worker.modeling.routing import Routing
from rljob_worker.modeling.row import Input, lay_out
from rljob_worker.runtime.devices import upload

_MOST_EXTENTS = 16000  # rows times pages; rounded up, they stay under the 65,535 runs that the GPU's kernel takes
_FACTS = 5  # the columns of a decoding step's table before its pages


class _Row(NamedTuple):
    tokens: Tensor
    positions: Tensor
    lasts: Tensor  # the place of each sequence's last token
    attends: Prefill | Continue
    pixels: dict[str, Tensor]


class BatchedRunner:
    def __init__(self, model: GenerationModel, cache_tokens: int, most_states: int | None = None) -> None:
        """`most_states` bounds the running sequences of a model with recurrent layers."""
        self._model, self._cache, self._most_states = model, Cache(model.config), most_states
        # A state is known only at a sequence's end, so no other can start from a part of it.
        self._pages = Pages(cache_tokens, keeps=not model.recurs)
        self._step = Replayed(model.device)
        self.seat, self.forget = self._pages.seat, self._pages.kept.clear

    @property
    def cache_bytes(self) -> int:
        return self._cache.nbytes

    def room(self, group: list[Sequence]) -> int:
        longest = max(sequence.limit for sequence in (*self._pages.seats, *group))
        rows = _MOST_EXTENTS // (self._pages.needed(longest) + 1)
        return min(self._pages.room(group), min(rows, self._most_states or rows) - len(self._pages.seats))

    def release(self, sequence: Sequence) -> None:
        completion, first = sequence.completion, sequence.request.experts_from
        if first is not None and completion.token_ids and self._cache.experts is not None:
            known = first + len(completion.experts) // self._cache.experts.shape[1]
            (slots,) = self._upload(self._pages.slots(sequence, len(sequence.tokens) - 1)[known:])
            completion.experts.frombytes(self._cache.experts[slots].cpu().numpy().tobytes())
        self._pages.release(sequence)

    def known(self, group: list[Sequence]) -> int:
        return self._pages.seats[group[0]].known

    def prefill(self, groups: list[list[Sequence]]) -> tuple[Tensor, int]:
        self._make_room()
        hidden, count = [], 0
        for _, alike in groupby(groups, key=lambda group: bool(group[0].request.images)):
            part = list(alike)
            row = self._lay_out_rest(part) if any(map(self.known, part)) else self._lay_out_whole(part)
            tokens, positions, lasts = self._upload(row.tokens, row.positions, row.lasts)
            pixels = dict(zip(row.pixels, self._upload(*row.pixels.values()), strict=True))
            hidden.append(self._hidden(tokens, positions, row.attends, **pixels)[lasts])
            count += tokens.numel()
        return self._model.logits(torch.cat(hidden)), count

    def decode(self, sequences: list[Sequence]) -> Tensor:
        seats, rows = self._pages.seats, []
        for s in sequences:
            last = len(s.tokens) - 1
            facts = s.tokens[-1], s.encoded(last + s.shift), last, seats[s].shared, seats[s].number
            rows.append([*facts, *self._pages.filled(s)])
        height = self._step.rounded(len(rows), 16)
        width = _FACTS + self._step.rounded(max(map(len, rows)) - _FACTS, 4)
        # A row of zeros reads and writes the first slot of page 0, and the state in seat 0.
        table = [row + [0] * (width - len(row)) for row in rows] + [[0] * width] * (height - len(rows))
        hidden = self._step(self._read_last_tokens, torch.tensor(table), self._cache.states.tensors)
        return self._model.logits(hidden[: len(rows)])

    def _lay_out_whole(self, groups: list[list[Sequence]]) -> _Row:
        sequences, seats = [sequence for group in groups for sequence in group], self._pages.seats
        inputs = [Input(torch.tensor(sequence.tokens), sequence.request.images) for sequence in sequences]
        row = lay_out(inputs, self._model.sight, self._model.switch)
        alike: dict[int, tuple[Tensor, list[int]]] = {}  # by the place of their last token
        for sequence, path in zip(sequences, row.paths, strict=True):
            alike.setdefault(int(path[-1]), (path, []))[1].append(seats[sequence].number)
            if row.positions.ndim > 2:
                sequence.shift = int(row.positions[..., path].max()) + 1 - len(path)
        starts = [self._upload(path, torch.tensor(numbers)) for path, numbers in alike.values() if self._model.recurs]
        # A group's first sequence writes the pages that they all share.
        skips = [seats[sequence].known for sequence in sequences]
        sources = torch.cat([path[skip:] for path, skip in zip(row.paths, skips, strict=True)])
        slots = torch.cat([self._pages.slots(s)[skip:] for s, skip in zip(sequences, skips, strict=True)])
        sources, slots = self._upload(sources, slots)
        attends = Prefill(self._cache, row.segments, sources, slots, starts)
        return _Row(row.tokens, row.positions, torch.stack([path[-1] for path in row.paths]), attends, row.pixels)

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
                positions.append(sequence.encoded(torch.arange(known, length)))
                seen.append(self._pages.slots(sequence))
                slots.append(seen[-1][known:])
        copies = self._pages.take_copies([group[0] for group in groups])
        pairs = torch.tensor([list(copies), list(copies.values())], dtype=torch.long)
        written, pairs, read = self._upload(torch.cat(slots), pairs, torch.cat(seen))
        attends = Continue(self._cache, written, pairs, read, list(map(len, slots)), list(map(len, seen)))
        return _Row(torch.tensor([tokens]), torch.cat(positions)[None], torch.tensor(lasts), attends, {})

    def _upload(self, *tensors: Tensor) -> list[Tensor]:
        return [upload(tensor, self._model.device) for tensor in tensors]

    def _read_last_tokens(self, table: Tensor) -> Tensor:
        tokens, encoded, positions, shared, seats, pages = table.split([1] * _FACTS + [table.shape[1] - _FACTS], 1)
        attends = Decode(self._cache, self._pages.size, positions, shared, pages, seats[:, 0])
        return self._hidden(tokens.T, encoded.T, attends)

    def _hidden(
        self, tokens: Tensor, positions: Tensor, attends: Prefill | Continue | Decode, **pixels: Tensor
    ) -> Tensor:
        chosen: dict[int, Tensor] = {}
        ours = {"segments": attends, "routing": Routing(tokens.numel(), chosen=chosen) if self._model.routes else None}
        outputs = self._model.module.base_model(tokens, position_ids=positions, use_cache=False, **ours, **pixels)
        if chosen:
            attends.note_experts(torch.cat(list(chosen.values()), 1).short())
        hidden: Tensor = outputs.last_hidden_state[0]
        return hidden

    def _make_room(self) -> None:
        pages = self._pages
        if (pages.highest + 1) * pages.size > self._cache.slots:
            self._step.forget()
            self._cache.grow(
                (max(pages.highest, min(int(pages.highest * CACHE_SPARE), pages.allowed)) + 1) * pages.size
            )
        seats = max(seat.number for seat in pages.seats.values()) + 1
        if self._model.recurs and seats > self._cache.states.seats:
            self._step.forget()
            self._cache.states.grow(seats)
