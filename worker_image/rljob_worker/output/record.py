"""job.json: whose output folder this is, which attempt may write it, and what the run is made from."""

import secrets
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from pydantic import Field, ValidationError

from rljob_api.errors import UserError
from rljob_api.protocol import Assignment, Message
from rljob_api.spec import RLJobSpec
from rljob_worker.output.inputs import Change, Inputs
from rljob_worker.output.lines import METRICS, SAMPLES, whole_lines
from rljob_worker.output.store import Store
from rljob_worker.weights.files import ADAPTER_CONFIG, CONFIG
from rljob_worker.weights.inventory import INVENTORY_FILE

RECORD = "job.json"
MODEL = "model"
CHECKPOINTS = "checkpoints"
EXPORTS = "exports"
REHEARSAL = "REHEARSAL.txt"
ENDINGS = "endings"
RESULTS = (CHECKPOINTS, EXPORTS, MODEL, METRICS, SAMPLES, REHEARSAL, ENDINGS)


class Result(Message):
    """Where a job last finished. It outlasts an extension, until that finishes in its turn."""

    step: int
    model_step: int  # of the weights in model/: an earlier one, if that was the best

    @property
    def state_file(self) -> str:
        """Like a checkpoint's state.json. Release 0.1.0 wrote none."""
        return f"{ENDINGS}/step-{self.step}.json"

    @property
    def kept_as(self) -> str:
        return f"{EXPORTS}/result-{self.step}"

    def folder_in(self, store: Store) -> Store:
        return store.within(self.kept_as if store.exists(f"{self.kept_as}/{INVENTORY_FILE}") else MODEL)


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
    steered_before: dict[str, int | float] = Field(default_factory=dict)  # for release 0.1.0, which recorded none
    job_results: dict[str, int] = Field(default_factory=dict)  # the result's step, of each job that fromJob names
    checkpoint_step: int | None = None
    result: Result | None = None
    finished: bool = False


def read_record(store: Store) -> JobRecord | None:
    content = store.read(RECORD)
    try:
        return None if content is None else JobRecord.model_validate_json(content)
    except ValidationError:
        message = f"{store.location}/{RECORD} is not an RLJob's record. Restore it, or use another output folder."
        raise UserError(message, "OutputInUse") from None


def result_of(store: Store, record: JobRecord) -> Result | None:
    """If its model is still there. Also of a job that release 0.1.0 finished."""
    result = record.result
    if result is None and record.finished and not record.rehearsal:
        with suppress(FileNotFoundError), store.reading(METRICS) as file:
            step = max((step for step, _ in whole_lines(file)), default=0)
            result = Result(step=step, model_step=step)
    return result if result and any(map(result.folder_in(store).exists, (CONFIG, ADAPTER_CONFIG))) else None


def write_record(store: Store, record: JobRecord, only_if_new: bool = False) -> None:
    store.write(RECORD, record.model_dump_json(indent=2).encode() + b"\n", only_if_new)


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
        self.record = (found or first).model_copy(update=own | {"result": found and result_of(store, found)})
        try:
            write_record(store, self.record, only_if_new=found is None)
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
            write_record(self._store, self.record)

    def _lost(self) -> UserError:
        message = f"Another run has taken over {self._store.location}, or removed it, so this one has stopped writing."
        return UserError(message, "OutputInUse")
