"""The Bradley-Terry loss on pairs, which DPO and the reward model share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rljob_worker.algorithms.base import Algorithm, Update
from rljob_worker.algorithms.terms import token_mean_weights
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs, Wants


class Preference(Algorithm, ABC):
    """For a batch of whole groups, each a chosen and then a rejected sequence."""

    @abstractmethod
    def scores(self, batch: Batch, outputs: Outputs) -> Tensor:
        """Per sequence: how much the model likes it."""

    def updates(self, batch: Batch) -> Iterator[Update]:
        batch = batch.with_per_sequence(sign=torch.tensor([1.0, -1.0]).repeat(len(batch) // 2))
        for part in self.mini_batches(batch):
            part = part.with_per_sequence(weight=torch.ones(len(part)) / len(part))
            part = part.with_per_token(weight=token_mean_weights(part))
            yield Update("actor", part, self.loss, Wants(entropy=self.settings.entropy_coefficient > 0))

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        margins = _sum_per_pair(batch.per_sequence["sign"] * self.scores(batch, outputs))
        loss = -(F.logsigmoid(margins) * _sum_per_pair(batch.per_sequence["weight"])).sum()
        if self.settings.entropy_coefficient:
            return loss - self.settings.entropy_coefficient * (outputs.entropies * batch.per_token["weight"]).sum()
        return loss

    def measure(self, update: Update, outputs: Outputs) -> None:
        scores, signs = self.scores(update.batch, outputs), update.batch.per_sequence["sign"]
        margins = _sum_per_pair(signs * scores)
        self.stats.mean("accuracy", margins > 0)
        self.stats.mean("margin", margins)
        self.stats.mean("chosen_score", scores[signs > 0])
        self.stats.mean("rejected_score", scores[signs < 0])
        self.stats.mean("entropy", outputs.entropies)


def _sum_per_pair(per_sequence: Tensor) -> Tensor:
    return per_sequence.view(-1, 2).sum(1)
