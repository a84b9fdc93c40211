"""Context parallelism, as in DeepSpeed-Ulysses: each rank along c computes a slice of the micro-batch's row.

Only where tokens meet does a rank see the whole row, and in attention then only for its share of the heads.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor
from torch.nn.functional import pad

from rljob_worker.engines.exchange import exchange
from rljob_worker.engines.grid import Grid
from rljob_worker.modeling.attention import Attends, Form, Mixer
from rljob_worker.modeling.outputs import Head, Outputs
from rljob_worker.modeling.packing import Pack


def slice_length(tokens: int, grid: Grid) -> int:
    """Slices are equally long, so the last ones may end in padding."""
    return -(-tokens // grid.size("context"))


class Slice:
    """`inputs` is this rank's part of a pack. `joined` makes the whole pack's outputs from those of the parts."""

    def __init__(self, whole: Pack, head: Head, grid: Grid) -> None:
        assert whole.segments is not None
        tokens = whole.tokens.shape[1]
        length = slice_length(tokens, grid)
        start = grid.index("context") * length
        own = slice(start, start + length)
        self._grid, self._reads = grid, len(whole.reads)
        self._own_reads = ((whole.reads >= own.start) & (whole.reads < own.stop)).nonzero()[:, 0]
        if whole.routing:
            whole.routing.keep(own)
        padding = (0, length * grid.size("context") - tokens)
        # With one more read, which is thrown away, every rank has the same kinds of outputs though it may read nothing.
        self.inputs = replace(
            whole,
            tokens=pad(whole.tokens, padding)[:, own],
            positions=pad(whole.positions, padding)[..., own],
            segments=cast(Any, _AcrossSlices(whole.segments, tokens, grid)),
            reads=pad(whole.reads[self._own_reads] - start, (0, 1)),
            targets=pad(whole.targets[self._own_reads], (0, 1)) if head == "language" else whole.targets,
        )

    def joined(self, outputs: Outputs) -> Outputs:
        """Every rank then computes the same loss, and passes its gradient back through its own outputs only."""
        return outputs.map(lambda own: self._join(own[:-1]) if len(own) else own)

    def _join(self, own: Tensor) -> Tensor:
        everyones = own.new_zeros(self._reads, *own.shape[1:]).index_copy_(0, self._own_reads, own.detach())
        return self._grid.sum(everyones, "context").index_copy(0, self._own_reads, own)


@dataclass(frozen=True)
class _AcrossSlices:
    whole: Attends
    tokens: int  # in the whole row, without padding
    grid: Grid

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, form: Form) -> Tensor:
        ranks, length = self.grid.size("context"), len(query)
        if form.sinks is not None:
            form = form._replace(sinks=form.sinks.chunk(ranks)[self.grid.index("context")])
        query, key, value = (self._by_heads(each.to(value.dtype)) for each in (query, key, value))
        attended = self._padded(self.whole.attend(layer, query, key, value, form), length)
        return self._exchange(attended).unflatten(0, (ranks, length)).transpose(0, 1).flatten(1, 2)

    def recur(self, layer: int, mixer: Mixer, hidden: Tensor) -> Tensor:
        """A state runs along the whole row, so every rank computes all of such a layer."""
        ranks = self.grid.size("context")
        mixed = self.whole.recur(layer, mixer, self._exchange(hidden.repeat(ranks, 1))[: self.tokens])
        return self._padded(mixed, len(hidden)).chunk(ranks)[self.grid.index("context")]

    def _by_heads(self, own: Tensor) -> Tensor:
        """From all heads of this rank's tokens to this rank's heads of all tokens. Too few key heads are repeated."""
        ranks = self.grid.size("context")
        if (repeats := ranks // math.gcd(own.shape[1], ranks)) > 1:
            own = own.repeat_interleave(repeats, 1)
        return self._exchange(own.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1))[: self.tokens]

    def _padded(self, rows: Tensor, length: int) -> Tensor:
        missing = length * self.grid.size("context") - len(rows)
        return pad(rows, (0, 0) * (rows.dim() - 1) + (0, missing)) if missing else rows

    def _exchange(self, rows: Tensor) -> Tensor:
        return exchange(rows, self.grid.group("context"))
