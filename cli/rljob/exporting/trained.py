"""Finds the weights to export in an output folder, and what their job was."""

import json
import re
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.local.status_files import STATUS
from rljob_api.errors import UserError
from rljob_api.manifest import load_manifest
from rljob_api.validation import parse_job
from rljob_worker.checkpoints.actor import SavedActor
from rljob_worker.checkpoints.catalog import list_checkpoints
from rljob_worker.checkpoints.search import Search
from rljob_worker.data.template import job_template
from rljob_worker.output.origin import Origin, public_spec
from rljob_worker.output.record import CHECKPOINTS, MODEL, JobRecord, Result, read_record, result_of
from rljob_worker.output.store import Store, usable
from rljob_worker.runtime.hub import is_on_hub
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter
from rljob_worker.weights.files import GENERATION_CONFIG

_CHECKPOINT_PATH = re.compile(rf"(?:(.*)/)?{CHECKPOINTS}/step-(\d+)-attempt-\d+/?")
_WHAT_TO_NAME = f"Name the output folder of a job that trains, or a {CHECKPOINTS}/step-N-attempt-A with that name."


@dataclass(frozen=True)
class Trained:
    store: Store  # the job's output folder
    step: int
    weights: SavedActor | Store  # a checkpoint, or the model of a step that has none
    origin: Origin
    state: dict[str, Any]  # the `extra` that was saved with the weights


def find_trained(folder: str, step: int | None, best: bool, manifest: Path | None) -> Trained:
    if named := _CHECKPOINT_PATH.fullmatch(folder):
        if step or best:
            raise UserError(
                f"--{'step' if step else 'best'}: {folder} is one checkpoint. Name the job's output folder."
            )
        folder, step = named[1] or ".", int(named[2])
    with usable("FOLDER", folder):
        store = Store(folder)
        record = read_record(store)
    if record and record.rehearsal:
        raise UserError(f"{folder} is the output of a rehearsal, whose model is a tiny random one. Run it in earnest.")
    search, result = Search(store, Ranks(), Reporter()), record and result_of(store, record)
    ending = json.loads((result and store.read(result.state_file)) or "{}").get("extra", {})
    finished_at = result.model_step if result and record and record.finished else None
    if best:
        newest = None if finished_at else search.own_since(0)
        step = ((SavedActor(store, newest).extra if newest else ending).get("best") or {}).get("step")
        if not step:
            raise UserError(f"--best: {folder} has no best step. That takes checkpoint.keepBest and an evaluation.")
    step = step or finished_at
    weights: SavedActor | Store
    if found := search.own_of(step) if step else search.own_since(result.step if result else 0):
        weights = SavedActor(store, found)
        step, state = found.step, weights.extra
    elif result and step in (None, result.model_step):
        step, weights, state = result.model_step, result.folder_in(store), ending
    else:
        whole = {each.step for each in list_checkpoints(store) if each not in search.passed_over and each.step != step}
        steps = ", ".join(map(str, sorted(whole | ({result.model_step} if result else set()))))
        fix = f"Give one of these as --step: {steps}." if steps else _WHAT_TO_NAME
        raise UserError(f"{folder} has no whole checkpoint{f' of step {step}' if step else ''}. {fix}")
    origin = Origin.model_validate(state["origin"]) if state.get("origin") else _unrecorded(store, record, manifest)
    return Trained(store, step, weights, _with_pinned_base(origin, record), state)


def _with_pinned_base(origin: Origin, record: JobRecord | None) -> Origin:
    """If the job that fromJob names has been extended, the model that this one began with has moved."""
    earlier_job, name = origin.base.removesuffix(f"/{MODEL}"), origin.spec["models"]["actor"].get("fromJob")
    if not record or name not in record.job_results or earlier_job == origin.base:
        return origin
    step = record.job_results[name]
    with suppress(UserError, ConnectionError), usable("--base", earlier_job):  # then --base can still name it
        base = Result(step=step, model_step=step).folder_in(Store(earlier_job))
        return origin.model_copy(update={"base": base.location})
    return origin


def _unrecorded(store: Store, record: JobRecord | None, file: Path | None) -> Origin:
    """Release 0.1.0 kept the manifest only under `rljob run`, and not the folder that its paths start from."""
    if file:
        manifest = load_manifest(file)
        named = [job for job in manifest.jobs if record and job.name == record.name]
        job, folder = named[0] if named else manifest.only_job(), manifest.folder
    elif kept := store.read(STATUS):
        job, folder = parse_job(json.loads(kept)), Path.cwd()
    else:
        raise UserError(f"{store.location} does not say what its job was. Give that with --manifest FILE.")
    actor, revision = job.spec.models.actor, None
    with chdir(folder):
        if actor.from_job:
            base = f"{store.location.rpartition('/')[0] or '.'}/{actor.from_job}/{MODEL}"
        elif is_on_hub(actor):
            base = str(actor.path)
            revision = (record.revisions if record else {}).get(f"{base}@{actor.revision or 'main'}", actor.revision)
        else:
            base = str(Store(str(actor.path)).local or actor.path)
        template = job_template(job.spec.data)
    ends = json.loads(store.read(f"{MODEL}/{GENERATION_CONFIG}") or "{}").get("eos_token_id") or []
    return Origin(
        job_name=job.name,
        spec=public_spec(job.spec),
        base=base,
        revision=revision,
        chat_template=template,
        end_tokens=[*(ends if isinstance(ends, list) else [ends]), *job.spec.sampling.stop_token_ids],
    )
