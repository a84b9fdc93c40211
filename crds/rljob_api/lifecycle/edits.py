"""An edit of the training settings ends the attempt, so that the next starts with them from its checkpoint."""

from rljob_api.lifecycle.trainers import close_attempt
from rljob_api.lifecycle.turn import MAX_MESSAGE_LENGTH, Turn
from rljob_api.lifecycle.workers import Cause
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, Steering
from rljob_api.steering import changed_fields, extends, steered_values, what_extends

REFUSED = "EditRefused"
UNUSED_EDIT = "before the edit of"  # in the message of a job whose result is not of its present settings
_REFUSAL = "The last edit is ignored, and the job keeps its earlier settings until that is mended."


def follow_edit(turn: Turn, spec: RLJobSpec) -> None:
    status, values = turn.status, steered_values(spec, with_defaults=False)
    old, generation = status.steering, status.observed_generation or 1
    if old is None:
        # What an earlier release began, it began with these values.
        status.steering = Steering(generation=1 if status.pinned or status.finished else generation, values=values)
        if status.steering.generation > 1:
            _hold_back_trainers(turn)
        return
    if not (fields := ", ".join(changed_fields(old.values, values))):
        return
    status.steering = Steering(generation=generation, values=values)
    step = status.progress.step
    if status.phase is Phase.SUCCEEDED and not (spec.algorithm.trains and extends(old.values, values, step)):
        advice = f" Raise {what_extends(values, step)} to train on." if spec.algorithm.trains else ""
        status.message = f"Finished at step {step}, {UNUSED_EDIT} {fields}.{advice}"
        return
    if status.phase is Phase.SUCCEEDED:
        cause = Cause("Extended", f"{fields} changed, so the job goes on from step {step}.")
    else:
        cause = Cause("Edited", f"{fields} changed. The trainer starts again, from its last checkpoint.")
    if status.finished:
        status.completion_time, status.start_time, status.failures = None, None, 0
        for slot in status.servers:
            slot.failures = 0
        turn.enter(Phase.PENDING, cause)
    if status.attempt_start_time is not None:
        close_attempt(turn)
        turn.enter(Phase.RESTARTING, cause)
    _hold_back_trainers(turn)


def note_refusal(turn: Turn, refusal: Cause | None) -> None:
    status = turn.status
    status.warnings = [warning for warning in status.warnings if not warning.startswith(_REFUSAL)]
    if refusal:
        message = f"{_REFUSAL} {refusal.message}"[: MAX_MESSAGE_LENGTH // 4]
        status.warnings.append(message)
        turn.set_condition(REFUSED, True, Cause(refusal.reason, message))
    elif status.condition(REFUSED):
        turn.set_condition(REFUSED, False, Cause("Accepted", ""))


def _hold_back_trainers(turn: Turn) -> None:
    """They start only once the status that names their settings is stored. Edits in quick succession share a start."""
    turn.status.retry_time = max(turn.retry_time(0), int(turn.now) + 1)
