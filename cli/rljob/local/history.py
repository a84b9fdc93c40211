"""What an output folder's earlier runs mean for this one: resume, extend, already finished, start anew, or refuse."""

import fcntl
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rljob.local.advice import other_inputs, other_settings
from rljob.local.inputs import compare_inputs, retrained_since_unrecorded
from rljob.local.order import Placed
from rljob.local.settings import SETTINGS, changed_code, changed_settings, read_settings, settings_of, steered_among
from rljob.local.status_files import EVENTS, STATUS
from rljob_api.errors import ManifestError, UserError
from rljob_api.manifest import Manifest
from rljob_api.spec import RLJobSpec
from rljob_api.steering import Values, changed_fields, extends, is_steerable, steered_values, with_values
from rljob_api.validation import parse_spec
from rljob_worker.checkpoints.catalog import list_checkpoints
from rljob_worker.output.record import (
    EXPORTS,
    MODEL,
    RECORD,
    RESULTS,
    JobRecord,
    read_record,
    refuse_foreign_files,
    result_of,
    write_record,
)
from rljob_worker.output.store import Store

_LOCK_WAIT_SECONDS = 2.0  # a run that was just killed may not have let go yet


@dataclass(frozen=True)
class Start:
    uid: str
    attempt: int = 0
    finished: bool = False
    checkpoint_step: int = 0  # of the newest one that was committed, or of the result to go on from
    warnings: tuple[str, ...] = ()  # what to know about a finished run's results
    edited: tuple[str, ...] = ()  # the settings that it goes on with other values of


@contextmanager
def only_run_in(folder: Path) -> Iterator[None]:
    """The kernel drops the lock when this process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"--output: {folder} cannot be written: {error.strerror}. Choose another folder.") from None
    with lock:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    fix = "Wait for it, or choose another --output. To change its settings, first stop it with Ctrl-C."
                    raise UserError(f"Another `rljob run` is writing {folder}. {fix}", "OutputInUse") from None
                time.sleep(0.1)
        yield


def begin(store: Store, manifest: Manifest, placed: Placed) -> Start:
    """Records the job's settings in the folder, unless that would lose a run with other ones.

    A finished run's inputs are checked here. Those of a run that resumes are checked by its trainer, as in a pod.
    """
    job = placed.job
    record, settings, start = read_record(store), settings_of(manifest, job), Start(str(uuid.uuid4()))
    if record is None:
        refuse_foreign_files(store, RESULTS if store.exists(SETTINGS) else (*RESULTS, EVENTS, STATUS))
    else:
        finished = record.finished and (store.exists(MODEL) or not job.spec.algorithm.trains)
        saved = next((checkpoint.step for checkpoint in list_checkpoints(store) if checkpoint.is_committed(store)), 0)
        has_results = record.finished or saved or record.checkpoint_step or any(map(store.exists, (MODEL, EXPORTS)))
        old, result = read_settings(store, record.name, job), result_of(store, record)
        before, now = steered_among(old), steered_among(settings)
        goes_on = not finished or bool(result and extends(before, now, result.step))
        changes = changed_settings(old, settings, not goes_on)
        if (changes or finished) if record.rehearsal else (changes and not has_results):
            for name in (*RESULTS, EVENTS, STATUS, RECORD):
                store.remove(name)
        elif refused := [field for field in changes if not (goes_on and is_steerable(field))]:
            raise ManifestError(other_settings(manifest, placed, record, old, refused, finished, saved))
        elif has_results and (retrained := retrained_since_unrecorded(record, placed)):
            raise ManifestError(other_inputs(placed, retrained))
        elif finished and (found := compare_inputs(record, manifest, placed)).replaced:
            raise ManifestError(other_inputs(placed, found.replaced))
        elif not goes_on:
            return Start(record.uid, record.attempt + 1, True, saved, found.warnings(changed_code(old, settings)))
        else:
            edited, step = tuple(changed_fields(before, now)), max(saved, result.step if result else 0)
            start = Start(record.uid, record.attempt + 1, False, step, edited=edited)
            # Or an extension that stops before its trainer is up would pass for finished with the new settings.
            news = {"finished": False, "result": result, "steered_before": _steered_before(record, job.spec, before)}
            write_record(store, record.model_copy(update=news))
    store.write(SETTINGS, json.dumps(settings, indent=2).encode())
    return start


def _steered_before(record: JobRecord, spec: RLJobSpec, before: Values) -> Values:
    """The checkpoints of release 0.1.0 do not hold them, so the trainer could not tell what has been edited."""
    if (record.made_from and record.made_from.steered) or record.steered_before:
        return record.steered_before
    return steered_values(parse_spec(with_values(spec.as_written(), before)))
