"""The Algorithm interface. An algorithm knows nothing of sharding, collectives or servers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import torch

from rljob_api.allocation import Call
from rljob_api.spec import RLJobSpec
from rljob_worker.core.batch import Batch
from rljob_worker.core.stats import Stats
from rljob_worker.engines.base import Loss
from rljob_worker.modeling.outputs import LOGPROBS_ONLY, Outputs, Wants


class ModelCalls(Protocol):
    def forward(self, call: Call, batch: Batch, wants: Wants = ...) -> Outputs:
        """The batch's outputs, without gradients."""

    def data_parallel_shares(self, batch: Batch) -> list[list[int]]:
        """The indices of the sequences that each of the actor's data-parallel ranks would train on."""


@dataclass(frozen=True)
class Update:
    """One optimizer update. `loss` is called on parts of `batch`, and what it returns for them is added up."""

    model: Literal["actor", "critic"]
    batch: Batch
    loss: Loss
    wants: Wants = LOGPROBS_ONLY

    @property
    def call(self) -> Call:
        return "actor_train" if self.model == "actor" else "critic_train"


class Algorithm:
    """Every rank calls each method with the same batch. As it stands it trains nothing, which is the eval job."""

    # If so, a rank's batch has every sequence's facts, but the tokens and per-token tensors of only some.
    needs_only_share: ClassVar[bool] = False

    def __init__(self, spec: RLJobSpec, stats: Stats) -> None:
        self.spec, self.settings, self.stats = spec, spec.algorithm, stats

    def prepare(self, batch: Batch, models: ModelCalls) -> Batch:
        """Attaches what the losses need, such as reference log-probabilities, values and advantages."""
        return batch

    def updates(self, batch: Batch) -> Iterable[Update]:
        """The step's updates, in order. With none, the step counts as skipped."""
        return ()

    def measure(self, update: Update, outputs: Outputs) -> None:
        """Records metrics in `self.stats`, from the outputs of the update's batch."""

    def state(self) -> dict[str, Any]:
        """What a resume needs, as JSON."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """Takes back a `state()`."""

    def mini_batches(self, batch: Batch) -> list[Batch]:
        """`updateEpochs` passes of `miniBatches` each. Groups are shuffled as wholes, to go on sharing a prompt."""
        if self.settings.mini_batches == 1:
            return [batch] * self.settings.update_epochs
        groups, parts = batch.group_members(), []
        for _ in range(self.settings.update_epochs):
            units = [groups[index] for index in torch.randperm(len(groups)).tolist()]
            if not batch.whole_groups:
                units = [[sequence] for group in units for sequence in group]
            for chosen in torch.arange(len(units)).tensor_split(self.settings.mini_batches):
                parts.append([sequence for index in chosen.tolist() for sequence in units[index]])
        return [batch.select(part) for part in parts if part]
