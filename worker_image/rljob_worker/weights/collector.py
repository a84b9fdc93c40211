"""Makes a version of the pieces that ranks hold. Each casts and compares its own, and the first writes the result."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgpack
import numpy as np
import torch

from rljob_worker.runtime.ranks import Ranks
from rljob_worker.weights.difference import DIFFERENCE_FILE, Change, compare, whole_change
from rljob_worker.weights.layout import Box, Form, ShardFiles, lay_out
from rljob_worker.weights.pieces import Piece
from rljob_worker.weights.shards import as_integers, served_type

# For each of the model's tensors, on every rank, the pieces of it that the rank holds. A collective.
Pieces = Callable[[], Iterator[list[Piece]]]

ROUND_BYTES = 1 << 28  # of weights, from all ranks together: the most that the first rank has of the others' at once
_ROUND_BYTES_OF_A_RANK = 1 << 25  # enough to keep its threads busy; more only raises the peak of a small job
_TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
}


@dataclass
class _Round:
    after: int  # the place in the stream by which all its pieces have come
    own: list[Box]


class Collector:
    """Every call is a collective, in which only the first rank has a folder."""

    def __init__(self, pieces: Pieces, dtype: torch.dtype | None, ranks: Ranks, remembers: bool = True) -> None:
        """To make differences it `remembers` its share of the last version, in host memory."""
        self._pieces, self._dtype, self._ranks, self._remembers = pieces, dtype, ranks, remembers
        self._last: dict[Box, np.ndarray] = {}
        self._forms: dict[str, Form] = {}
        self._rounds: list[_Round] = []
        self._share_out()

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in self._forms.values())

    @property
    def first_type(self) -> torch.dtype:
        first = next(iter(self._forms.values())).dtype
        return next(dtype for dtype, name in _TYPE_NAMES.items() if name == first)

    def write_whole(self, folder: Path | None) -> None:
        self._last.clear()
        if folder:
            lay_out(self._forms, folder)
            files = ShardFiles(folder)
        for change in self._changes():
            files.write(change.box, change.data)

    def write_difference(self, folder: Path | None) -> float:
        """From what was written last. Returns the share of the numbers that changed."""
        changes, changed = self._changes(), 0
        if not folder:
            return float(len(list(changes)))  # none come to this rank
        with (folder / DIFFERENCE_FILE).open("wb") as file:
            for change in changes:
                file.write(msgpack.packb(change))
                changed += change.changed
        return changed / sum(math.prod(form.shape) for form in self._forms.values())

    def _changes(self) -> Iterator[Change]:
        rounds, own = self._rounds[::-1], {box for each in self._rounds for box in each.own}
        waiting: dict[Box, Piece] = {}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for place, pieces in enumerate(self._small_pieces()):
                waiting |= {piece.box: piece for piece in pieces if piece.box in own}
                while rounds and rounds[-1].after == place:
                    due = [self._on_host(waiting.pop(box)) for box in rounds.pop().own]
                    yield from chain.from_iterable(self._ranks.gather(list(pool.map(self._change, due))))

    def _on_host(self, piece: Piece) -> Piece:
        """Only this thread uses the GPU. A CPU's pieces are cast by the others."""
        if piece.values.is_cpu:
            return piece
        return piece._replace(values=piece.values.detach().to(served_type(piece.name, piece.values, self._dtype)).cpu())

    def _change(self, piece: Piece) -> Change:
        box, new = piece.box, as_integers(piece.values, served_type(piece.name, piece.values, self._dtype))
        if box not in self._last:
            if self._remembers:
                self._last[box] = new.copy()
            return whole_change(box, new)
        change = compare(box, self._last[box], new)
        self._last[box][:] = new
        return change

    def _small_pieces(self) -> Iterator[list[Piece]]:
        return ([small for piece in pieces for small in piece.cut_small()] for pieces in self._pieces())

    def _share_out(self) -> None:
        """Of the ranks that hold the same box, the one with least to do takes it. All work out the same rounds."""
        own = [[(piece.box, self._form(piece)) for piece in pieces] for pieces in self._small_pieces()]
        load, covered = Counter[int](), Counter[str]()
        boxes: list[Box] = []
        size, most = 0, min(ROUND_BYTES, _ROUND_BYTES_OF_A_RANK * self._ranks.size)
        for place, by_rank in enumerate(zip(*self._ranks.all_gather(own), strict=True)):
            holders: dict[Box, list[int]] = defaultdict(list)
            # Every rank's first, then every rank's second, so that all have work in a round.
            in_turn = sorted((turn, rank) for rank, held in enumerate(by_rank) for turn in range(len(held)))
            for turn, rank in in_turn:
                box, form = by_rank[rank][turn]
                holders[box].append(rank)
                self._forms[box.key] = form
            for box, ranks in holders.items():
                rank, numbers = min(ranks, key=load.__getitem__), math.prod(box.shape)
                load[rank] += numbers
                covered[box.key] += numbers
                boxes += [box] if rank == self._ranks.rank else []
                size += numbers * self._forms[box.key].itemsize
                if size >= most:
                    self._rounds.append(_Round(place, boxes))
                    boxes, size = [], 0
        self._rounds.append(_Round(len(own) - 1, boxes))
        if wrong := [key for key, form in self._forms.items() if covered[key] != math.prod(form.shape)]:
            raise RuntimeError(f"the ranks' pieces of {wrong[0]} do not add up to it")

    def _form(self, piece: Piece) -> Form:
        dtype = served_type(piece.name, piece.values, self._dtype)
        return Form(_TYPE_NAMES[dtype], dtype.itemsize, piece.whole)
