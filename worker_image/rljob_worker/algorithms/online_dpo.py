"""Online DPO: DPO on the best and the worst of each prompt's own samples."""

from dataclasses import replace

from torch import Tensor

from rljob_worker.algorithms.base import ModelCalls, Update
from rljob_worker.algorithms.dpo import Dpo
from rljob_worker.algorithms.terms import Episodes, kl_estimate
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs


class OnlineDpo(Dpo):
    def prepare(self, batch: Batch, models: ModelCalls) -> Batch:
        episodes = Episodes(batch)
        rewards, paired = episodes.shared(batch.per_sequence["reward"]).tolist(), []
        for members in map(Tensor.tolist, episodes.by_group):
            best, worst = max(members, key=rewards.__getitem__), min(members, key=rewards.__getitem__)
            if rewards[best] > rewards[worst]:
                paired += [best, worst]
        self.stats.total("pairs", len(paired) // 2)
        sequences = [index for each in paired for index in (episodes.of_sequence == each).nonzero()[:, 0].tolist()]
        pairs = replace(batch.select(sequences), whole_groups=True)
        return super().prepare(pairs, models) if paired else pairs

    def measure(self, update: Update, outputs: Outputs) -> None:
        super().measure(update, outputs)
        reference = update.batch.per_token["reference_logprobs"]
        self.stats.mean("kl", kl_estimate(self.settings.kl_estimator or "k1", outputs.logprobs, reference))
        if self.settings.mini_batches * self.settings.update_epochs == 1:  # or the weights have moved since
            self.stats.mean("logprob_mismatch", (outputs.logprobs - update.batch.per_token["sampled_logprobs"]).abs_())
