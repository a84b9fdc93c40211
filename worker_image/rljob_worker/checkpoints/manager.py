"""When a checkpoint is due, writing it while training goes on, and resuming from one."""

import json
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rljob_api.errors import ManifestError, UserError
from rljob_api.spec import RLJobSpec
from rljob_worker.checkpoints.catalog import STATE, Checkpoint, list_checkpoints
from rljob_worker.checkpoints.search import Search
from rljob_worker.checkpoints.snapshot import Snapshot, snapshot
from rljob_worker.checkpoints.tensors import Files, load_tensors, save_tensors
from rljob_worker.engines.base import Engine
from rljob_worker.output.folder import OutputFolder
from rljob_worker.output.record import Result
from rljob_worker.output.store import Store, usable
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import Reporter

log = logging.getLogger(__name__)


class Checkpoints:
    """Every rank calls every method."""

    def __init__(
        self, spec: RLJobSpec, output: OutputFolder, ranks: Ranks, reporter: Reporter, data_fingerprint: str
    ) -> None:
        self._spec, self._output, self._ranks, self._reporter = spec, output, ranks, reporter
        # A position in the data is a count of batches. It means the same rows only while these stay the same.
        self._position_depends_on = {"data.train": data_fingerprint, "batchSize": spec.batch_size}
        self._writers = ranks.for_another_thread()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._damaged: set[Checkpoint] = set()
        self._last_step, self._last_time = 0, time.monotonic()
        self._saved_step: int | None = None  # of the newest checkpoint in the job's own folder

    def restore(
        self, engines: Mapping[str, Engine], load_result: Callable[[Result], None] | None = None
    ) -> tuple[int, dict[str, Any]]:
        """The step and the `extra` of the job's newest whole checkpoint, or else of spec.resumeFrom, or (0, {}).

        A job that has finished once and has no checkpoint as new as that goes on from its result.
        """
        step, extra, record = 0, {}, self._output.record
        own, result = Search(self._output.store, self._ranks, self._reporter), record.result
        # Adapters cannot be told apart from a model that they are merged into.
        can_use_result = result and result.model_step == result.step and not self._spec.models.actor.lora
        if result and can_use_result:
            found = own.own_since(result.step)
        else:
            found = own.own(ever_committed=record.checkpoint_step is not None)
        if found:
            step, extra = found.step, self._load(own.store, found, engines)
            self._saved_step = step
            self._reporter.checkpointed(step)
        elif result and can_use_result and load_result:
            step = result.step
            load_result(result)
        elif (choice := self._spec.resume_from) and self._spec.algorithm.trains:
            with usable("spec.resumeFrom.path", choice.path):
                self._output.history = Store(choice.path)
                found = Search(self._output.history, self._ranks, self._reporter).chosen(choice)
            if self._spec.steps is not None and self._spec.steps < found.step:
                problem = f"is {self._spec.steps}, and the checkpoint is of step {found.step}. It counts from step 1"
                raise ManifestError(f"spec.steps: {problem} of the first job, so raise it.")
            step, extra = found.step, self._load(self._output.history, found, engines)
        if result and step == result.step and (content := own.store.read(result.state_file)):
            extra = self._extra_of(content, step, own.store)  # it has been written since any checkpoint of that step
        self._output.update_record(checkpoint_step=self._saved_step)
        self._damaged, self._last_step, self._last_time = set(own.passed_over), step, time.monotonic()
        self._reporter.training_began()
        return step, extra

    def holds(self, step: int) -> bool:
        """Whether the job's newest checkpoint is of this step."""
        return step == self._saved_step

    def steps(self) -> set[int]:
        store = self._output.store
        listed = list_checkpoints(store) if self._ranks.is_first else []
        return self._ranks.broadcast({entry.step for entry in listed if entry.is_committed(store)})

    def go_back_to(self, step: int, engines: Mapping[str, Engine]) -> bool:
        """Loads the job's checkpoint of that step, if it is whole."""
        self.wait()
        if found := Search(self._output.store, self._ranks, self._reporter).own_of(step):
            self._load(self._output.store, found, engines)
        return found is not None

    def state_of(self, extra: dict[str, Any]) -> dict[str, Any]:
        return {"positionDependsOn": self._position_depends_on, "extra": extra}

    def due(self, step: int) -> bool:
        """Also raises the error of a checkpoint that has failed in the background."""
        if self._writing and self._writing.done():
            self.wait()
        every_steps, seconds = self._spec.checkpoint.every_steps, self._spec.checkpoint.interval_seconds
        if every_steps and step % every_steps == 0:
            return True
        return seconds is not None and self._ranks.broadcast(time.monotonic() - self._last_time >= seconds)

    def save(self, step: int, engines: Mapping[str, Engine], extra: dict[str, Any], best: int | None = None) -> None:
        """Returns once the state is copied to host memory. A step that it could resume from is not saved again.

        The checkpoint of the step `best` is never removed, and has to be in the job's own folder.
        """
        if self.holds(step) or best != step == self._last_step:
            return
        self.wait()
        self._reporter.progress("taking a checkpoint")
        tensors = snapshot({name: engine.state() for name, engine in engines.items()})
        content = json.dumps(self.state_of(extra)).encode() if self._ranks.is_first else b""
        checkpoint = Checkpoint(step, self._output.attempt)
        self._writing = self._thread.submit(self._write, checkpoint, tensors, content, best)
        self._saved_step, self._last_step, self._last_time = step, step, time.monotonic()

    def wait(self) -> None:
        """Until the last checkpoint is committed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Lets a checkpoint that is under way finish. Its failure must not hide the error that ended the training."""
        try:
            self.wait()
        except Exception as error:
            log.warning("the last checkpoint was not finished: %s", error)
        self._thread.shutdown()

    def _load(self, store: Store, checkpoint: Checkpoint, engines: Mapping[str, Engine]) -> dict[str, Any]:
        self._reporter.progress(f"loading the checkpoint of step {checkpoint.step}")
        folder = store.within(checkpoint.folder)
        extra = self._extra_of(folder.read(STATE) or b"", checkpoint.step, store)
        tensors = {name: engine.state() for name, engine in engines.items()}
        load_tensors(tensors, Files(folder, self._reporter.progress), self._writers.control)
        for name, engine in engines.items():
            engine.load_state(tensors[name])
        log.info("resumed from %s", folder.location)
        return extra

    def _extra_of(self, content: bytes, step: int, store: Store) -> dict[str, Any]:
        state = json.loads(content)
        for field, value in self._position_depends_on.items():
            if state["positionDependsOn"][field] != value:
                raise UserError(
                    f"spec.{field}: has changed since the checkpoint of step {step} in {store.location}, "
                    f"so a resume would skip or repeat rows. Put it back. {self._output.how_to_start_over}",
                    "DataChanged",
                )
        return dict(state["extra"])

    def _write(self, checkpoint: Checkpoint, tensors: Snapshot, state: bytes, best: int | None) -> None:
        store, first = self._output.store, self._ranks.is_first
        files = Files(store.within(checkpoint.folder), self._reporter.progress)
        try:
            save_tensors(tensors, files, self._writers.control)
            tensors.clear()
            digests = self._writers.all_gather(files.digests)
            failure = self._commit(checkpoint, files, digests, state, best) if first else None
            if failure := self._writers.broadcast(failure):
                raise failure
        except Exception:
            # On a full disk, the part that was written is in the way of everything else.
            with suppress(Exception):
                if first and not checkpoint.is_committed(store):
                    checkpoint.remove(store)
            raise
        self._reporter.checkpointed(checkpoint.step)

    def _commit(
        self, checkpoint: Checkpoint, files: Files, digests: list[dict], state: bytes, best: int | None
    ) -> Exception | None:
        """Gives back its error, for all ranks to raise."""
        try:
            with files.create_stream(STATE, "wb") as stream:
                stream.write(state)
            self._output.sync()  # or a resume could find steps that were never logged
            everything = {name: digest for share in (*digests, files.digests) for name, digest in share.items()}
            checkpoint.commit(self._output.store, everything)
            self._output.update_record(checkpoint_step=checkpoint.step)
            log.info("committed %s", checkpoint.folder)
            self._prune(checkpoint, best)
        except Exception as error:
            return error
        return None

    def _prune(self, newest: Checkpoint, best: int | None) -> None:
        store = self._output.store
        listed = [entry for entry in list_checkpoints(store) if entry.attempt <= newest.attempt]
        usable = [entry for entry in listed if entry <= newest and entry not in self._damaged - {newest}]
        whole = [entry for entry in usable if entry.is_committed(store)]
        kept = whole[: self._spec.checkpoint.keep] + [entry for entry in whole if entry.step == best][:1]
        for entry in listed:
            if entry not in kept:
                entry.remove(store)
