"""What an output folder's earlier runs mean for this one: resume, already finished, start anew, or refuse."""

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
from rljob.local.settings import SETTINGS, changed_code, changed_settings, read_settings, settings_of
from rljob.local.status_files import EVENTS, STATUS
from rljob_api.errors import ManifestError, UserError
from rljob_api.manifest import Manifest
from rljob_worker.checkpoints.catalog import list_checkpoints
from rljob_worker.output.record import EXPORTS, MODEL, RECORD, RESULTS, read_record, refuse_foreign_files
from rljob_worker.output.store import Store

_LOCK_WAIT_SECONDS = 2.0  # a run that was just killed may not have let go yet


@dataclass(frozen=True)
class Start:
    uid: str
    attempt: int = 0
    finished: bool = False
    checkpoint_step: int = 0  # of the newest one that was committed
    warnings: tuple[str, ...] = ()  # what to know about a finished run's results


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
                    message = f"Another `rljob run` is writing {folder}. Wait for it, or choose another --output."
                    raise UserError(message, "OutputInUse") from None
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
        old = read_settings(store, record.name, job)
        changes = changed_settings(old, settings, finished)
        if (changes or finished) if record.rehearsal else (changes and not has_results):
            for name in (*RESULTS, EVENTS, STATUS, RECORD):
                store.remove(name)
        elif changes:
            raise ManifestError(other_settings(manifest, placed, record, old, changes, finished, saved))
        elif has_results and (retrained := retrained_since_unrecorded(record, placed)):
            raise ManifestError(other_inputs(placed, retrained))
        elif finished:
            found = compare_inputs(record, manifest, placed)
            if found.replaced:
                raise ManifestError(other_inputs(placed, found.replaced))
            return Start(record.uid, record.attempt + 1, True, saved, found.warnings(changed_code(old, settings)))
        else:
            start = Start(record.uid, record.attempt + 1, False, saved)
    store.write(SETTINGS, json.dumps(settings, indent=2).encode())
    return start
