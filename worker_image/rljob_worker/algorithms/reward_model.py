"""A reward model: one score for each sequence, trained to be higher for the chosen one."""

from torch import Tensor

from rljob_worker.algorithms.preference import Preference
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs


class RewardModel(Preference):
    def scores(self, batch: Batch, outputs: Outputs) -> Tensor:
        return outputs.scores[:, 0]
