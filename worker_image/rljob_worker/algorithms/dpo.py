"""DPO: a sequence's score is how much likelier the actor has made it than the reference does."""

from torch import Tensor

from rljob_worker.algorithms.base import ModelCalls
from rljob_worker.algorithms.preference import Preference
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs


class Dpo(Preference):
    def prepare(self, batch: Batch, models: ModelCalls) -> Batch:
        return batch.with_per_token(reference_logprobs=models.forward("ref_inf", batch).logprobs)

    def scores(self, batch: Batch, outputs: Outputs) -> Tensor:
        return self.settings.beta * batch.sum_per_sequence(outputs.logprobs - batch.per_token["reference_logprobs"])
