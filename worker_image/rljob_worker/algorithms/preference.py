"""The Bradley-Terry loss on pairs, which DPO and the reward model share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from rljob_worker.algorithms.base import Algorithm, Update
from rljob_worker.algorithms.terms import Episodes, token_mean_weights
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs, Wants


class Preference(Algorithm, ABC):
    """For a batch of whole groups, each a chosen and then a rejected episode."""

    @abstractmethod
    def scores(self, batch: Batch, outputs: Outputs) -> Tensor:
        """Per sequence: how much the model likes it."""

    def updates(self, batch: Batch) -> Iterator[Update]:
        episodes, first = Episodes(batch).of_sequence, _first_of_group(batch)
        batch = batch.with_per_sequence(sign=torch.where(episodes == episodes[first], 1.0, -1.0))
        for part in self.mini_batches(batch):
            opens_pair = _first_of_group(part) == torch.arange(len(part))
            part = part.with_per_sequence(weight=opens_pair / opens_pair.sum())
            part = part.with_per_token(weight=token_mean_weights(part))
            yield Update("actor", part, self.loss, Wants(entropy=self.settings.entropy_coefficient > 0))

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        margins = _sum_per_pair(batch, batch.per_sequence["sign"] * self.scores(batch, outputs))
        loss = -(F.logsigmoid(margins) * batch.per_sequence["weight"]).sum()
        if self.settings.entropy_coefficient:
            return loss - self.settings.entropy_coefficient * (outputs.entropies * batch.per_token["weight"]).sum()
        return loss

    def measure(self, update: Update, outputs: Outputs) -> None:
        batch, scores = update.batch, self.scores(update.batch, outputs)
        pairs, signs = batch.per_sequence["weight"] > 0, batch.per_sequence["sign"]
        chosen, rejected = (_sum_per_pair(batch, scores.where(signs == sign, 0))[pairs] for sign in (1, -1))
        self.stats.mean("accuracy", chosen > rejected)
        self.stats.mean("margin", chosen - rejected)
        self.stats.mean("chosen_score", chosen)
        self.stats.mean("rejected_score", rejected)
        self.stats.mean("entropy", outputs.entropies)


def _first_of_group(batch: Batch) -> Tensor:
    """Per sequence: the index of its group's first. A group's sequences are neighbours."""
    indices = torch.arange(len(batch), device=batch.groups.device)
    return indices.where(batch.groups != batch.groups.roll(1), 0).cummax(0).values


def _sum_per_pair(batch: Batch, per_sequence: Tensor) -> Tensor:
    """At each pair's first sequence, and 0 at the others: a GPU would be waited for to count the pairs."""
    return torch.zeros_like(per_sequence).index_add(0, _first_of_group(batch), per_sequence)
