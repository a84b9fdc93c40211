"""job.json: whose output folder this is, which attempt may write it, and what the run is made from."""

import secrets
import threading
from collections.abc import Collection
from typing import Any

from pydantic import Field, ValidationError

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment, Message
from rljob_api.spec import RLJobSpec
from rljob_worker.output.inputs import Change, Inputs
from rljob_worker.output.lines import METRICS, SAMPLES
from rljob_worker.output.store import Store

RECORD = "job.json"
MODEL = "model"
CHECKPOINTS = "checkpoints"
EXPORTS = "exports"
REHEARSAL = "REHEARSAL.txt"
RESULTS = (CHECKPOINTS, EXPORTS, MODEL, METRICS, SAMPLES, REHEARSAL)


class JobRecord(Message):
    name: str
    uid: str
    attempt: int = 0
    writer: str = ""
    rehearsal: bool = False
    revisions: dict[str, str] = Field(default_factory=dict)  # the commit of each hub model
    made_from: Inputs | None = None  # None until training begins, and in a folder of release 0.1.0
    resumed_from: str | None = None  # the UID of the job whose checkpoint it went on from
    changes: list[Change] = Field(default_factory=list)
    checkpoint_step: int | None = None
    finished: bool = False


def read_record(store: Store) -> JobRecord | None:
    content = store.read(RECORD)
    try:
        return None if content is None else JobRecord.model_validate_json(content)
    except ValidationError:
        message = f"{store.location}/{RECORD} is not an RLJob's record. Restore it, or use another output folder."
        raise UserError(message, "OutputInUse") from None


def refuse_foreign_files(store: Store, names: Collection[str] = RESULTS) -> None:
    """For a folder with no record."""
    listed = sorted(set(names) & set(store.children()))
    # Some object stores go on listing a folder whose objects have all been removed.
    if found := [name for name in listed if store.local or store.is_file(name) or store.files(name)]:
        message = f"{store.location} holds {found[0]}, which this job would overwrite. Use another output folder."
        raise UserError(message, "OutputInUse")


class Ownership:
    """The right to write a folder. Another job never gets it, and a later attempt takes it from an earlier one.

    An attempt on a node that was given up for dead may still be running. It asks before it changes anything shared.
    """

    def __init__(self, store: Store, assignment: Assignment, spec: RLJobSpec) -> None:
        self._store, self._lock = store, threading.Lock()
        own = {"attempt": assignment.attempt, "writer": secrets.token_hex(8), "finished": False}
        found = read_record(store)
        if found is None:
            refuse_foreign_files(store)
        elif found.uid != assignment.job_uid:
            raise UserError(
                f"{store.location} is the output of another job, named {found.name}. Give this job a folder of its "
                "own, and set spec.resumeFrom if it should go on from that one's checkpoint.",
                "OutputInUse",
            )
        elif found.attempt > assignment.attempt:
            raise self._lost()
        first = JobRecord(name=assignment.job_name, uid=assignment.job_uid, rehearsal=spec.rehearsal)
        self.record = (found or first).model_copy(update=own)
        try:
            self._write(only_if_new=found is None)
        except FileExistsError:
            raise self._lost() from None

    def check(self) -> None:
        found = read_record(self._store)
        if found is None or found.writer != self.record.writer:
            raise self._lost()

    def update(self, **fields: Any) -> None:
        with self._lock:
            self.check()
            self.record = self.record.model_copy(update=fields)
            self._write()

    def _write(self, only_if_new: bool = False) -> None:
        self._store.write(RECORD, self.record.model_dump_json(indent=2).encode() + b"\n", only_if_new)

    def _lost(self) -> UserError:
        message = f"Another run has taken over {self._store.location}, or removed it, so this one has stopped writing."
        return UserError(message, "OutputInUse")
