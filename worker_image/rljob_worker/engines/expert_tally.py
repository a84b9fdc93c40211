"""How a call's tokens were spread over the experts: the metrics, and the loss that evens it out."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from rljob_worker.core.batch import Batch
from rljob_worker.engines.base import EngineConfig
from rljob_worker.modeling.packing import Pack
from rljob_worker.modeling.routing import Routing
from rljob_worker.runtime.devices import upload
from rljob_worker.runtime.ranks import Ranks


class ExpertTally:
    """For a dense model, nothing is ever noted."""

    def __init__(self, batch: Batch, config: EngineConfig, trains: bool) -> None:
        self._replays, self._per_sequence = config.replica.role == "actor", config.head == "score"
        self._coefficient = config.replica.model.balancing_coefficient if trains else 0.0
        self._reads = max(1, len(batch) if self._per_sequence else int(batch.loss_lengths.sum()))
        self._routings: dict[int, Routing] = {}
        self._imbalances: list[Tensor] = []

    def watch(self, index: int, part: Batch, inputs: Pack) -> Pack:
        routing = self._routings[index] = Routing(inputs.tokens.numel(), inputs.experts if self._replays else None)
        if self._coefficient:
            sequences = torch.arange(len(part)) if self._per_sequence else part.sequence_of_token
            routing.balanced = inputs.reads, upload(sequences, inputs.reads.device), len(part)
        return replace(inputs, routing=routing)

    def loss(self, index: int) -> Tensor | float:
        """A micro-batch's part of the mean over the call's tokens with a loss, and over the layers."""
        routing = self._routings.get(index)
        if routing is None or routing.balanced is None:
            return 0.0
        if not routing.imbalances:
            raise ValueError("balancingCoefficient is set, but the model has no experts that can be evened out")
        imbalance = torch.stack(list(routing.imbalances.values())).mean() / self._reads
        self._imbalances.append(imbalance.detach())
        return self._coefficient * imbalance

    def metrics(self, ranks: Ranks, counts_imbalance: bool) -> dict[str, float]:
        """A collective. Ranks that compute on the same tokens count them again, which changes no share."""
        routings = self._routings.values()
        own = (
            _added(routing.loads for routing in routings),
            _added(routing.overruled for routing in routings),
            sum(map(float, self._imbalances)) if counts_imbalance else 0.0,
        )
        all_loads, all_overruled, imbalances = zip(*ranks.all_gather(own), strict=True)
        if not (by_layer := _added(all_loads)):
            return {}
        loads = torch.stack(list(by_layer.values())).float()
        metrics = {
            "experts/max_load": float((loads.amax(1) / loads.mean(1)).mean()),
            "experts/unused": float((loads == 0).float().mean()),
        }
        overruled, known = sum(_added(all_overruled).values(), torch.zeros(2)).tolist()
        if known:
            metrics["experts/disagreement"] = overruled / known
        return metrics | ({"experts/balancing_loss": sum(imbalances)} if self._coefficient else {})


def _added(parts: Iterable[dict[int, Tensor]]) -> dict[int, Tensor]:
    """By layer, on the host."""
    totals: dict[int, Tensor] = {}
    for part in parts:
        totals |= {layer: totals[layer] + counts if layer in totals else counts for layer, counts in part.items()}
    return {layer: counts.cpu() for layer, counts in totals.items()}
