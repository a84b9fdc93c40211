"""What an output folder's earlier runs mean for this one: resume, already finished, start anew, or refuse."""

import fcntl
import hashlib
import json
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob.local.status_files import EVENTS, STATUS
from rljob.local.surroundings import laid_out_files
from rljob_api.errors import ManifestError, UserError
from rljob_api.manifest import Manifest
from rljob_api.spec import RLJob
from rljob_api.spec.pods import PodSettings
from rljob_worker.checkpoints.catalog import list_checkpoints
from rljob_worker.output.record import EXPORTS, MODEL, RECORD, RESULTS, read_record, refuse_foreign_files
from rljob_worker.output.store import Store

SETTINGS = "run-settings.json"

_LOCK_WAIT_SECONDS = 2.0  # a run that was just killed may not have let go yet
# These say how a job runs and not what it learns, so a stopped job may go on with other values.
_FREE_TO_CHANGE = {"checkpoint", "logging", "maxTokensPerMicroBatch", "activationCheckpointing"}


@dataclass(frozen=True)
class Start:
    uid: str
    attempt: int = 0
    finished: bool = False
    checkpoint_step: int = 0  # of the newest one that was committed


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


def begin(store: Store, manifest: Manifest, job: RLJob) -> Start:
    """Records the job's settings in the folder, unless that would lose a run with other ones."""
    record, settings, start = read_record(store), _settings(manifest, job), Start(str(uuid.uuid4()))
    if record is None:
        refuse_foreign_files(store, RESULTS if store.exists(SETTINGS) else (*RESULTS, EVENTS, STATUS))
    else:
        finished = record.finished and (store.exists(MODEL) or not job.spec.algorithm.trains)
        saved = next((checkpoint.step for checkpoint in list_checkpoints(store) if checkpoint.is_committed(store)), 0)
        has_results = record.finished or saved or record.checkpoint_step or any(map(store.exists, (MODEL, EXPORTS)))
        changes = _changes(_read_settings(store, record.name), settings, finished)
        if (changes or finished) if record.rehearsal else (changes and not has_results):
            for name in (*RESULTS, EVENTS, STATUS, RECORD):
                store.remove(name)
        elif changes:
            raise ManifestError(_explain(store, changes, finished, bool(saved)))
        else:
            start = Start(record.uid, record.attempt + 1, finished, saved)
    if not start.finished:
        store.write(SETTINGS, json.dumps(settings, indent=2).encode())
    return start


def _read_settings(store: Store, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(store.read(SETTINGS) or b""))
    except (ValueError, TypeError):
        raise UserError(
            f"{store.location} is the output of {name}, which `rljob run` did not start. Choose another --output, "
            "and set spec.resumeFrom to go on from its checkpoint.",
            "OutputInUse",
        ) from None


def _settings(manifest: Manifest, job: RLJob) -> dict[str, Any]:
    """By field. Those that concern only pods are left out, and with them any secrets in `env`."""
    ignored = set(PodSettings.model_fields) - {"generation", "packages"}
    spec = job.spec.model_dump(mode="json", exclude_defaults=True, exclude=ignored)
    for field in ("replicas", "template", "profile"):
        spec.get("generation", {}).pop(field, None)
    files = {f"spec.files: {name}": _digest(content) for name, content in laid_out_files(manifest, job).items()}
    return {"metadata.name": job.name, **dict(_leaves("spec", spec)), **files}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(f"{path}[{index}]", item)
    else:
        may_be_secret = isinstance(value, str) and ("://" in value or ".args" in path or ".headers" in path)
        yield path, _digest(value.encode()) if may_be_secret else value


def _digest(content: bytes) -> dict[str, str]:
    return {"sha256": hashlib.sha256(content).hexdigest()}


def _changes(old: dict[str, Any], new: dict[str, Any], finished: bool) -> list[str]:
    return [
        f"{field} (was {json.dumps(old[field])})" if not isinstance(old.get(field, {}), dict) else field
        for field in {**old, **new}
        if old.get(field) != new.get(field) and (finished or not _FREE_TO_CHANGE & set(field.split(".")))
    ]


def _explain(store: Store, changes: list[str], finished: bool, resumes: bool) -> str:
    listed = ", ".join(changes[:8]) + (f" and {len(changes) - 8} more" if len(changes) > 8 else "")
    go_on = f" To go on from its checkpoint there, add --set resumeFrom.path={store.location}." if resumes else ""
    return (
        f"{store.location} holds {'a finished' if finished else 'an unfinished'} run with other settings: {listed}.\n"
        f"Undo the change, remove that folder, or choose another with --output.{go_on}"
    )
