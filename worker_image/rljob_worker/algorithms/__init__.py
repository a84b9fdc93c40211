"""The algorithms. The names exported here are the public interface for writing your own."""

from rljob_worker.algorithms.base import Algorithm, ModelCalls, Update
from rljob_worker.core.batch import Batch
from rljob_worker.modeling.outputs import Outputs, Wants

__all__ = ["Algorithm", "Batch", "ModelCalls", "Outputs", "Update", "Wants"]
