"""Why an output folder cannot be used again, with the ways out that work for this job."""

import json
import re
import shlex
from itertools import count
from pathlib import PurePath
from typing import Any

from rljob.local.inputs import compare_inputs
from rljob.local.order import Placed
from rljob.local.settings import FILE_PREFIX, steered_among
from rljob_api.manifest import Manifest
from rljob_api.spec import RLJobSpec
from rljob_api.steering import is_steerable, what_extends
from rljob_worker.output.inputs import listed
from rljob_worker.output.record import MODEL, JobRecord, result_of
from rljob_worker.output.store import Store
from rljob_worker.weights.files import CONFIG

# After a change of these, a checkpoint no longer fits the rows, the models or the algorithm.
_BOUND_TO_CHECKPOINTS = re.compile(
    r"spec\.(batchSize|rehearsal|data\.(?!eval|shuffle)|algorithm\.(name|calls|rows)"
    r"|models\.(actor|critic)\.(path|revision|fromJob|lora|randomWeights))"
)


def other_settings(
    manifest: Manifest,
    placed: Placed,
    record: JobRecord,
    old: dict[str, Any],
    changes: list[str],
    finished: bool,
    saved: int,
) -> str:
    """`saved` is the step of the folder's newest checkpoint."""
    described = [
        field if isinstance(old.get(field, {}), dict) else f"{field} (was {json.dumps(old[field])})"
        for field in changes
    ]
    lines = [
        f"{placed.output} holds {'a finished' if finished else 'an unfinished'} run with other settings: "
        f"{listed(described)}."
    ]
    result = result_of(Store(placed.output), record)
    if result and all(map(is_steerable, changes)):
        lines.append(f"To train on with them, also raise {what_extends(steered_among(old), result.step)}.")
    if all(field.startswith("spec.export.") for field in changes):
        lines.append(f"To write its model in another form, or push it, use: rljob export {shlex.quote(placed.output)}")
    # After a change of these settings, the inputs would differ because of it.
    comparable = not any(map(_BOUND_TO_CHECKPOINTS.match, changes))
    replaced = compare_inputs(record, manifest, placed).replaced if comparable else []
    if bound := [name for name in replaced if name.startswith(_inputs_of_checkpoints(placed.job.spec))]:
        lines.append(f"These inputs have changed too, so it cannot go on from a checkpoint: {listed(bound)}.")
    if not bound and saved and comparable and _can_go_on(placed.job.spec, old, changes, saved):
        length = _length_beyond(saved, placed.job.spec, old, is_last=bool(finished and result and result.step == saved))
        lines.append(f"To fork it from its checkpoint of step {saved}, {_how_to_go_on(manifest, placed, length)}")
    elif Store(placed.output).exists(f"{MODEL}/{CONFIG}"):
        lines.append(f"To fork it from its model, run a job with {placed.output}/{MODEL} as models.actor.path.")
    return "\n".join([*lines, f"To keep it as it is, undo the change. {_how_to_start_over(placed)}"])


def other_inputs(placed: Placed, replaced: list[str]) -> str:
    return (
        f"{placed.output} holds a run that was made from other inputs. These have changed since: {listed(replaced)}.\n"
        f"To keep it as it is, put them back. {_how_to_start_over(placed)}"
    )


def _how_to_start_over(placed: Placed) -> str:
    stale = [folder for folder in placed.followers if Store(folder).children()]
    return f"To start over, add --overwrite, choose another --output, or remove: {shlex.join([placed.output, *stale])}"


def _inputs_of_checkpoints(spec: RLJobSpec) -> tuple[str, ...]:
    """A checkpoint has a model's whole weights, unless it has only adapters."""
    trained = {"spec.models.actor": spec.models.actor, "spec.models.critic": spec.models.critic}
    return "spec.data.train", *(field for field, model in trained.items() if model and model.lora)


def _can_go_on(spec: RLJobSpec, old: dict[str, Any], changes: list[str], saved: int) -> bool:
    files = [PurePath(field.removeprefix(FILE_PREFIX)) for field in changes if field.startswith(FILE_PREFIX)]
    other_rows = any(file.match(source.path) for file in files for source in spec.data.train if source.path != ".")
    long_enough = (
        spec.steps >= saved
        if spec.steps
        else "spec.steps" not in old and (spec.epochs or 1) >= old.get("spec.epochs", 1)
    )
    return long_enough and not other_rows


def _length_beyond(saved: int, spec: RLJobSpec, old: dict[str, Any], is_last: bool) -> dict[str, int]:
    """A fork counts from the first job's step 1, so one that is no longer than its checkpoint would train nothing."""
    if spec.steps:
        return {"steps": 2 * saved} if spec.steps == saved else {}
    epochs = spec.epochs or 1
    return {"epochs": epochs + 1} if is_last and epochs == old.get("spec.epochs", 1) else {}


def _how_to_go_on(manifest: Manifest, placed: Placed, length: dict[str, int]) -> str:
    """A job never writes to the folder that it goes on from, so it needs another."""
    free = next(folder for number in count(2) if not Store(folder := f"{placed.output}-{number}").children())
    if len(manifest.jobs) > 1:  # --set and --output would apply to all of them
        fields = " and ".join(f"{key}: {value}" for key, value in {"resumeFrom": _resume_from(free), **length}.items())
        return f"move it to {free}, and give {placed.job.name} this in the manifest: {fields}"
    settings = {"resumeFrom": _resume_from(placed.output), **length}
    flags = [flag for key, value in settings.items() for flag in ("--set", f"{key}={value}")]
    return f"add: {shlex.join(['--output', free, *flags])}"


def _resume_from(folder: str) -> str:
    return f"{{path: {json.dumps(folder, ensure_ascii=False)}}}"
