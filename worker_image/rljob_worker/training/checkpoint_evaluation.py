"""An eval job with resumeFrom: its actor takes the weights of another job's checkpoint."""

from rljob_api.spec.checkpoint import ResumeFrom
from rljob_worker.checkpoints.actor import SavedActor
from rljob_worker.checkpoints.search import Search
from rljob_worker.engines.base import Engine
from rljob_worker.engines.blueprint import Blueprint
from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.inputs import Inputs
from rljob_worker.output.record import MODEL, read_record, result_of
from rljob_worker.output.store import Store, usable
from rljob_worker.training.context import Context


def load_checkpoint_to_evaluate(
    context: Context, choice: ResumeFrom, actor: Engine, blueprint: Blueprint, inputs: Inputs, output: OutputFolder
) -> None:
    """A collective."""
    with usable("spec.resumeFrom.path", choice.path):
        output.history = Store(choice.path)
        found = Search(output.history, context.ranks, context.reporter).chosen(choice)
    result = (record := read_record(output.history)) and record.finished and result_of(output.history, record)
    if result and choice.step is None and result.model_step != found.step:
        context.reporter.warn(
            f"spec.resumeFrom: this scores the newest checkpoint, of step {found.step}, but that job's {MODEL}/ is of "
            f"step {result.model_step}. Set resumeFrom.step, or name that folder as models.actor.path instead."
        )
    context.reporter.progress(f"loading the checkpoint of step {found.step}")
    saved = SavedActor(output.history, found, context.reporter.progress)
    if identity := inputs.weights.get(blueprint.field):
        saved.check_base(identity, blueprint.field)
    actor.load_weights(saved.weights(blueprint, context.spec.models.actor.lora))
    context.stats.set({"checkpoint_step": found.step})
