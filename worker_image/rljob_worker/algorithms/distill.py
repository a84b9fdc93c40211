"""On-policy distillation: a sampled token's advantage is how much likelier the teacher finds it than the actor does.

Its expected gradient is that of the reverse KL divergence at each position, so the teacher need only give one number
for each token, as an endpoint can.
"""

from torch import Tensor

from rljob_worker.algorithms.base import ModelCalls
from rljob_worker.algorithms.grpo import Grpo
from rljob_worker.core.batch import Batch


class Distill(Grpo):
    def with_advantages(self, batch: Batch, kl_penalties: Tensor, models: ModelCalls) -> Batch:
        batch, own = self.logprobs_before_step(batch, models)
        kl = own - models.forward("teacher_inf", batch).logprobs
        self.stats.mean("teacher_kl", kl)
        batch = super().with_advantages(batch.with_per_token(teacher_kl=kl), kl_penalties, models)
        advantage = batch.per_token["advantage"] - self.settings.teacher_weight * batch.per_token["teacher_kl"]
        return batch.with_per_token(advantage=advantage)
