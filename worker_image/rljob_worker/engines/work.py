"""One rank's part of a call: its micro-batches, and the outputs and loss that they come to."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from rljob_api.dimensions import Dimensions
from rljob_worker.core.batch import Batch
from rljob_worker.core.records import Tokens
from rljob_worker.core.runs import take_runs
from rljob_worker.core.share import borrow, carry, held_by_each, part_of
from rljob_worker.engines.base import EngineConfig, Loss
from rljob_worker.engines.expert_tally import ExpertTally
from rljob_worker.engines.grid import Grid
from rljob_worker.modeling.outputs import OUTPUT_NAMES, Outputs, Wants
from rljob_worker.modeling.packing import Pack, Packer
from rljob_worker.modeling.splitting import MicroBatch, split
from rljob_worker.runtime.devices import upload


def share_out(batch: Batch, config: EngineConfig, grid: Grid, packer: Packer) -> list[list[MicroBatch]]:
    """Each data-parallel rank's micro-batches."""
    layout, budget = grid.layout, config.max_tokens * grid.layout.context
    if not len(batch):
        return [[] for _ in range(layout.data)]
    if layout.pipeline > 1:
        # Stages work at the same time only if there are more micro-batches than stages.
        budget = min(budget, math.ceil(int(batch.lengths.sum()) / (layout.data * 2 * layout.pipeline)))
    return split(batch, config.head, layout.data, budget, packed=packer.packs)


def halved(batch: Batch, config: EngineConfig, grid: Grid, packer: Packer) -> int | None:
    """The budget, halved until the batch is split otherwise. None once the longest sequence alone is too much."""
    before, longest = share_out(batch, config, grid, packer), max(batch.lengths.tolist(), default=math.inf)
    while config.max_tokens * grid.layout.context > longest and config.max_tokens > 1:
        config = replace(config, max_tokens=config.max_tokens // 2)
        if share_out(batch, config, grid, packer) != before:
            return config.max_tokens
    return None


def output_ranks(shares: list[list[MicroBatch]], grid: Grid) -> Tensor:
    """Per sequence: the rank that has its outputs."""
    ranks = torch.zeros(sum(map(len, chain(*shares))), dtype=torch.long)
    for data_index, share in enumerate(shares):
        ranks[list(chain(*share))] = grid.last_rank_of(data_index)
    return ranks


class Work:
    """Every rank has as many micro-batches as the busiest, since they meet in collectives. Fillers weigh nothing.

    A micro-batch is packed when its turn comes, so on a GPU while the one before is being computed.
    """

    def __init__(
        self,
        batch: Batch,
        config: EngineConfig,
        grid: Grid,
        packer: Packer,
        wants: Wants,
        loss: Loss | None = None,
        trains: bool = True,
    ) -> None:
        """A collective: it fetches the sequences that this rank computes and does not hold."""
        self.wants, self.trains = wants, trains
        self._batch, self._config, self._grid, self._packer, self._loss = batch, config, grid, packer, loss
        shares = share_out(batch, config, grid, packer)
        self._share = shares[grid.index("data")]
        self._count = max(grid.layout.pipeline, *map(len, shares))
        self._output_ranks = output_ranks(shares, grid)
        computed = [self._output_ranks == grid.last_rank_of(index) for index in range(len(shares))]
        needed = batch if loss else replace(batch, per_token={})
        self._at_hand = borrow(needed, [computed[grid.index("data", rank)] for rank in range(grid.ranks.size)])
        self._experts = ExpertTally(batch, config, trains)
        self._packed: dict[int, tuple[Batch, Pack]] = {}
        self._outputs: dict[int, Outputs] = {}
        self._losses: list[Tensor] = []
        self._counts: list[tuple[int, int, int]] = []  # of tokens, of pairs of them, and of rows of logits

    def __len__(self) -> int:
        return self._count

    @cached_property
    def most_tokens(self) -> int:
        return max(self._pack(index)[1].tokens.numel() for index in range(len(self)))

    def give_up(self) -> None:
        """Drops what was computed. From now on every micro-batch of this rank is a filler."""
        self._share, self._packed, self._outputs = [], {}, {}
        self._experts = ExpertTally(self._batch, self._config, self.trains)

    def inputs(self, index: int) -> Pack:
        self._config.on_progress()
        part, pack = self._pack(index)
        inputs = pack.to(self._grid.ranks.device)
        return self._experts.watch(index, part, inputs) if index < len(self._share) else inputs

    def finish(self, index: int, outputs: Outputs) -> Tensor:
        """Records a micro-batch's outputs on the last stage, and gives the number to differentiate."""
        # Every weight gets a gradient even where the loss ignores the outputs, or ranks would reduce different sets.
        device = self._grid.ranks.device
        total = torch.cat([upload(getattr(outputs, name).flatten()[:0], device) for name in OUTPUT_NAMES]).sum()
        if index >= len(self._share):
            return total
        micro_batch, inputs = self._packed.pop(index)
        self._outputs[index] = outputs.map(Tensor.detach)
        self._counts.append((inputs.tokens.numel(), inputs.pairs, len(outputs.logprobs)))
        if self._loss is None:
            return total
        loss = self._loss(micro_batch.to(device), outputs)
        self._losses.append(loss.detach())
        return total + loss + self._experts.loss(index)

    def gather(self, sizes: Dimensions | None = None) -> tuple[Outputs, float, int]:
        """The outputs that go with this rank's batch; and the whole's loss and its forward pass's operations."""
        ranks, batch = self._grid.ranks, self._batch
        counted = self._grid.is_lead
        own = self._own_outputs() if counted else {}
        loss = sum(map(float, self._losses)) if counted else 0
        operations = sum(sizes.operations(*counts) for counts in self._counts) if sizes and counted else 0
        told = ranks.all_gather(({name: values.shape[1:] for name, values in own.items()}, loss, operations))
        shapes = {name: shape for found, _, _ in told for name, shape in found.items()}
        outputs = {}
        for name in sorted(shapes):
            runs, wanted = batch.loss_lengths, held_by_each(batch, ranks)
            if name == "scores":
                runs, wanted = torch.ones_like(runs), [torch.ones(len(batch), dtype=torch.bool)] * ranks.size
            values = own.pop(name, torch.empty(0, *shapes[name]))
            (outputs[name],) = carry([values], runs, self._output_ranks, wanted, ranks)
        return Outputs(**outputs), float(sum(each[1] for each in told)), sum(each[2] for each in told)

    def expert_metrics(self) -> dict[str, float]:
        """A collective."""
        return self._experts.metrics(self._grid.ranks, self._grid.is_lead)

    def _pack(self, index: int) -> tuple[Batch, Pack]:
        if index not in self._packed:
            real = index < len(self._share)
            part = part_of(self._at_hand, self._share[index]) if real else Batch.of([[Tokens([0, 0], [False, True])]])
            self._packed[index] = part, self._packer.lay_out(part, self._config.head)
        return self._packed[index]

    def _own_outputs(self) -> dict[str, Tensor]:
        """On the host and in the batch's order, without those that are empty."""
        members = torch.tensor([member for index in self._outputs for member in self._share[index]], dtype=torch.long)
        own = {}
        for name in OUTPUT_NAMES:
            if parts := [part for outputs in self._outputs.values() if len(part := getattr(outputs, name))]:
                runs = torch.ones_like(members) if name == "scores" else self._batch.loss_lengths[members]
                (own[name],) = take_runs([torch.cat(parts).to("cpu", torch.float32)], runs, members.argsort())
        self._outputs.clear()
        return own
