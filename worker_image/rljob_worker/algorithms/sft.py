"""Supervised fine-tuning: the negative log-likelihood of the answers' tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rljob_worker.algorithms.base import Algorithm, ModelCalls, Update
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs, Wants


class Sft(Algorithm):
    def prepare(self, batch: Batch, models: ModelCalls) -> Batch:
        per_rank = self.settings.loss_normalization == "perRank"
        shares = models.data_parallel_shares(batch) if per_rank else [list(range(len(batch)))]
        counted = [(share, tokens) for share in shares if (tokens := int(batch.loss_lengths[share].sum()))]
        weights = torch.zeros(len(batch))
        for share, tokens in counted:
            weights[share] = 1 / (tokens * len(counted))
        return batch.with_per_token(weight=batch.spread(weights))

    def updates(self, batch: Batch) -> Iterator[Update]:
        yield Update("actor", batch, self.loss, Wants(logit_range=True))

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        return -(outputs.logprobs * batch.per_token["weight"]).sum()

    def measure(self, update: Update, outputs: Outputs) -> None:
        batch, lengths = update.batch, update.batch.loss_lengths
        self.stats.mean("perplexity", (-batch.sum_per_sequence(outputs.logprobs.double()) / lengths)[lengths > 0].exp())
        self.stats.total("completion_tokens", lengths)
        self.stats.total("prompt_tokens", batch.lengths - lengths)
        self.stats.minimum("logit_min", outputs.min_logits)
        self.stats.maximum("logit_max", outputs.max_logits)
