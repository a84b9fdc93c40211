"""One rank's part of a call: its micro-batches, and the outputs and loss that they come to."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rljob_api.dimensions import Dimensions
from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Tokens
from rljob_worker.engines.base import EngineConfig, Loss
from rljob_worker.engines.grid import Grid
from rljob_worker.modeling.outputs import OUTPUT_NAMES, Head, Outputs, Wants
from rljob_worker.modeling.packing import Pack, pack
from rljob_worker.modeling.splitting import MicroBatch, join, split
from rljob_worker.runtime.devices import upload

LayOut = Callable[[Batch, Head], Pack]


def share_out(batch: Batch, config: EngineConfig, grid: Grid, lay_out: LayOut) -> list[list[MicroBatch]]:
    """Each data-parallel rank's micro-batches."""
    layout, budget = grid.layout, config.max_tokens
    if not len(batch):
        return [[] for _ in range(layout.data)]
    if layout.pipeline > 1:
        # Stages work at the same time only if there are more micro-batches than stages.
        budget = min(budget, math.ceil(len(batch.tokens) / (layout.data * 2 * layout.pipeline)))
    return split(batch, config.head, layout.data, budget, packed=lay_out is pack)


class Work:
    """Every rank has as many micro-batches as the busiest, since they meet in collectives. Fillers weigh nothing."""

    def __init__(
        self, batch: Batch, config: EngineConfig, grid: Grid, lay_out: LayOut, wants: Wants, loss: Loss | None = None
    ) -> None:
        self.wants = wants
        self._batch, self._grid, self._loss = batch, grid, loss
        self._on_progress = config.on_progress
        shares = share_out(batch, config, grid, lay_out)
        self._share = shares[grid.index("data")]
        self._micro_batches = [batch.select(members) for members in self._share]
        fillers = max(grid.layout.pipeline, *map(len, shares)) - len(self._share)
        filler = Batch.of([[Tokens([0, 0], [False, True])]])
        self._packs = [lay_out(micro_batch, config.head) for micro_batch in self._micro_batches + [filler] * fillers]
        self._outputs: dict[int, Outputs] = {}
        self._losses: list[Tensor] = []

    def __len__(self) -> int:
        return len(self._packs)

    @property
    def trains(self) -> bool:
        return self._loss is not None

    @property
    def most_tokens(self) -> int:
        return max(inputs.tokens.numel() for inputs in self._packs)

    def inputs(self, index: int) -> Pack:
        self._on_progress()
        return self._packs[index].to(self._grid.ranks.device)

    def finish(self, index: int, outputs: Outputs) -> Tensor:
        """Records a micro-batch's outputs on the last stage, and gives the number to differentiate."""
        # Every weight gets a gradient even where the loss ignores the outputs, or ranks would reduce different sets.
        device = self._grid.ranks.device
        total = torch.cat([upload(getattr(outputs, name).flatten()[:0], device) for name in OUTPUT_NAMES]).sum()
        if index >= len(self._share):
            return total
        self._outputs[index] = outputs.map(Tensor.detach)
        if self._loss is None:
            return total
        loss = self._loss(self._micro_batches[index].to(device), outputs)
        self._losses.append(loss.detach())
        return total + loss

    def gather(self, sizes: Dimensions | None = None) -> tuple[Outputs, float, int]:
        """On every rank: the whole batch's outputs, its loss, and the operations of its forward pass."""
        own = [(self._share[index], outputs.map(Tensor.cpu)) for index, outputs in self._outputs.items()]
        mine = own, sum(map(float, self._losses)), sum(self._operations(i, sizes) for i in self._outputs if sizes)
        shares, losses, operations = zip(
            *self._grid.ranks.all_gather(mine if self._grid.index("tensor") == 0 else ([], 0.0, 0)), strict=True
        )
        parts = [part for share in shares for part in share]
        return join(self._batch, parts) if parts else Outputs(), float(sum(losses)), sum(operations)

    def _operations(self, index: int, sizes: Dimensions) -> int:
        inputs = self._packs[index]
        return sizes.operations(inputs.tokens.numel(), inputs.pairs, len(self._outputs[index].logprobs))
