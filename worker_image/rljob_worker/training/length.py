"""What it means for a resumed job that its length has changed."""

from collections.abc import Collection

from rljob_api.errors import ManifestError
from rljob_worker.output.folder import OutputFolder
from rljob_worker.training.context import Context
from rljob_worker.training.learning_rate import learning_rate


def fit_length(context: Context, output: OutputFolder, step: int, scheduled_before: int | None) -> None:
    """`step` is the restored one. Steps that are trained are never undone."""
    total, warn = context.total_steps, context.reporter.warn
    if step > context.scheduled_steps and output.history is not output.store:
        problem = f"they end at step {total}, and the checkpoint is of step {step}"
        raise ManifestError(f"spec.epochs: {problem}. They count from the start of the first job, so raise them.")
    if step > context.scheduled_steps:
        warn(f"The job was to end at step {total}, but had trained {step} steps by then. It ends with those.")
        context.end_at(step)
    elif step == context.scheduled_steps and output.history is not output.store and context.spec.algorithm.trains:
        warn(
            f"Nothing is trained: the job ends at step {step}, which is that of spec.resumeFrom's checkpoint. Steps "
            "and epochs count from the start of the first job, so raise them."
        )
    elif step < total and scheduled_before and step <= scheduled_before != total:
        schedule = context.spec.models.actor.optimizer.model_copy(update={"learning_rate": 1.0})
        last, following = learning_rate(schedule, step, scheduled_before), learning_rate(schedule, step + 1, total)
        if learning_rate(schedule, step, total) != last:
            warn(
                f"The learning rate's schedule now spans {total} steps in place of {scheduled_before}, so the rate "
                f"goes from {last:.1%} of its peak at step {step} to {following:.1%} at step {step + 1}."
            )


def tell_of_extension(
    context: Context, output: OutputFolder, step: int, from_checkpoint: bool, trained: Collection[str]
) -> None:
    """For a job that has finished once, and lacks a checkpoint of that step."""
    result, warn = output.record.result, context.reporter.warn
    if result is None:
        return
    advice = "To keep one, make checkpoint.everySteps a divisor of steps."
    if step < result.step:
        warn(
            f"Step {result.step}, where the job had finished, has no checkpoint, and its model cannot stand in for "
            f"one. The steps after {step} are trained again. {advice}"
        )
    elif step == result.step < context.total_steps and not from_checkpoint:
        fresh = "the optimizer and the critic start" if "critic" in trained else "the optimizer starts"
        warn(f"Step {step} has no checkpoint, so the job goes on from its model's weights, and {fresh} anew. {advice}")
