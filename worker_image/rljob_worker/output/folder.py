"""The output folder as the training loop sees it. Every rank calls every method, and rank 0 writes."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rljob_api.protocol import Assignment
from rljob_api.spec import RLJobSpec
from rljob_worker.output.lines import METRICS, SAMPLES, live_folder, whole_lines
from rljob_worker.output.record import REHEARSAL, JobRecord, Ownership
from rljob_worker.output.step_files import StepFiles, json_line
from rljob_worker.output.store import Store, sync_to_disk, usable
from rljob_worker.runtime.ranks import Ranks
from rljob_worker.runtime.reporting import REHEARSAL_NOTE, Reporter
from rljob_worker.weights.files import CONFIG
from rljob_worker.weights.inventory import INVENTORY_FILE

log = logging.getLogger(__name__)

_STAGING = ".staging-"


def lines_of(store: Store, name: str = METRICS) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), store.reading(name) as file:
        yield from (json.loads(line) for _, line in whole_lines(file))


class OutputFolder:
    def __init__(self, assignment: Assignment, spec: RLJobSpec, ranks: Ranks, reporter: Reporter | None = None) -> None:
        """A collective. It fails if the folder is another job's."""
        self.attempt = assignment.attempt
        self._assignment, self._ranks, self._reporter = assignment, ranks, reporter or Reporter()
        self._step_files: StepFiles | None = None
        with usable("spec.storage", assignment.output):
            self.store = Store(assignment.output)
            self._ownership = self._take_over(spec) if ranks.is_first else None
        self.history = self.store  # where the lines of the steps before a restored one are
        self._record = ranks.broadcast(self._ownership.record if self._ownership else None)

    @property
    def record(self) -> JobRecord:
        """Up to date on rank 0. Other ranks have it as it was when this attempt began."""
        assert self._record
        return self._ownership.record if self._ownership else self._record

    @property
    def how_to_start_over(self) -> str:
        """For a refusal of the checkpoint in `history`."""
        way = "remove that folder, or make a new job" if self.history is self.store else "remove spec.resumeFrom"
        return f"To train from the start instead, {way}."

    def update_record(self, **fields: Any) -> None:
        if self._ownership:
            self._ownership.update(**fields)

    def start_after(self, step: int) -> None:
        """Drops the lines of steps after a restored one, since they will be run again."""
        if self._ownership:
            self._ownership.check()
            self._step_files = StepFiles(self.store, self._ownership, live_folder(self._assignment), self.history, step)

    def log_step(self, metrics_line: Mapping[str, Any], samples: Sequence[Mapping[str, Any]]) -> None:
        if self._step_files:
            self._step_files.append(SAMPLES, ({"step": metrics_line["step"], **sample} for sample in samples))
            self._step_files.append(METRICS, [metrics_line])

    def logged_before(self, step: int) -> dict[str, Any] | None:
        """A collective. A restored step's metrics and samples."""
        found = None
        if self._ranks.is_first and (lines := [line for line in lines_of(self.history) if line["step"] == step]):
            samples = [line for line in lines_of(self.history, SAMPLES) if line["step"] == step]
            found = {"metrics": lines[0], "samples": samples}
        return self._ranks.broadcast(found)

    def metrics(self) -> Iterator[dict[str, Any]]:
        """On rank 0, the lines so far."""
        return lines_of(Store(str(live_folder(self._assignment))))

    def sync(self) -> None:
        """Makes the logged lines durable, and raises if another attempt has taken over. From any thread."""
        if self._ownership:
            self._ownership.check()
        if self._step_files:
            self._step_files.sync()

    def write_lines(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Replaces a JSON Lines file."""
        if self._ownership:
            self._ownership.check()
            with self.store.writing(name) as file:
                file.writelines(map(json_line, rows))

    @contextmanager
    def local_file(self, name: str) -> Iterator[Path]:
        """A path to write a file or a folder at, which is `name` afterwards. Any rank may use it alone."""
        with self._staging() as staging:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            yield staging / name
            if (staging / name).exists():
                self._publish(staging, name)

    def export(self, name: str, write: Callable[[Path | None], None]) -> None:
        """A collective, as `write` is. Only rank 0 gives it a folder."""
        self._reporter.progress(f"writing {name}")
        if self._ownership:
            with self.local_file(name) as target:
                target.mkdir()
                write(target)
                self._ownership.check()
            log.info("wrote %s/%s", self.store.location, name)
        else:
            write(None)
        self._ranks.barrier()

    def copy_model(self, name: str, copy: str) -> None:
        """Unless the copy is whole already. On a volume its files are links, and take no space."""
        if not self._ownership or self.store.exists(f"{copy}/{INVENTORY_FILE}"):
            return
        source, target = self.store.within(name), self.store.within(copy)
        self.store.remove(copy)
        for file in sorted(source.files(), key=lambda file: file == INVENTORY_FILE):
            with suppress(OSError):  # not every volume has hard links
                if source.local and target.local:
                    (target.local / file).parent.mkdir(parents=True, exist_ok=True)
                    os.link(source.local / file, target.local / file)
                    continue
            target.copy_from(source, file, self._reporter.progress)

    @contextmanager
    def on_this_machine(self, name: str) -> Iterator[Path]:
        """One of the output's folders, or a copy of it."""
        source = self.store.within(name)
        with self._staging() as staging:
            for file in () if source.local else source.files():
                Store(str(staging)).copy_from(source, file, self._reporter.progress)
            yield source.local or staging

    def finish(self) -> None:
        self.sync()
        self.update_record(finished=True)

    def close(self) -> None:
        if self._step_files:
            self._step_files.close()

    def _take_over(self, spec: RLJobSpec) -> Ownership:
        ownership = Ownership(self.store, self._assignment, spec)
        for name in self.store.children():
            if name.startswith(_STAGING) or (name.startswith(".") and name.endswith(".partial")):
                self.store.remove(name)
        if spec.rehearsal:
            self.store.write(REHEARSAL, f"{REHEARSAL_NOTE}\n".encode())
        return ownership

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=self.store.local or self._assignment.scratch))
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _publish(self, staging: Path, name: str) -> None:
        staged = Store(str(staging))
        if self.store.local is None:
            # Object storage has no rename. A model is loadable once it has its config, so that comes last.
            self.store.remove(f"{name}/{CONFIG}")
            for stale in set(self.store.files(name)) - set(staged.files(name)):
                self.store.remove(f"{name}/{stale}")
            for file in sorted(staged.files(), key=lambda file: file.endswith(f"/{CONFIG}")):
                self.store.copy_from(staged, file, self._reporter.progress)
            return
        for file in staged.files():
            sync_to_disk(staging / file)
        target = self.store.local / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            target.rename(staging / ".replaced")
        (staging / name).replace(target)
        sync_to_disk(target.parent)
