"""Output folders on this machine, as jobs for the dashboard."""

import fcntl
import functools
import hashlib
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pydantic_core

from rljob.local.status_files import EVENTS, STATUS
from rljob_api.lifecycle import WorkerId
from rljob_api.status import Phase, format_time
from rljob_operator.jobs.curves import RECENT_STEPS, SPARKLINE_POINTS, Curves
from rljob_operator.jobs.history import History, Json
from rljob_operator.jobs.source import MAX_EVENTS, MAX_LOG_BYTES, MAX_LOG_LINES
from rljob_operator.kube.errors import ApiError
from rljob_worker.output.lines import METRICS, SAMPLES, last_step, raw_lines_from, read_steps
from rljob_worker.output.record import RECORD

_MAX_DEPTH = 3
_MAX_POINTS = 2048
_OPEN_JOBS = 32  # whose curves stay in memory
_CHUNK_BYTES = 4 << 20
_TAIL_BYTES = 16 << 10
_LAST = 1 << 62
_LOG_NAME = re.compile(r"(trainer|generation)-([0-9]+)")


class FolderSource:
    """A job is named by its folder, since the runs of a sweep may share a name. The way to it is its namespace.

    Both follow from the folder's path and the roots alone, so no other folder can ever take an address over.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [root.resolve() for root in roots]
        self._top = Path(os.path.commonpath(self._roots))
        self._folders: dict[tuple[str, str], Path] = {}

    def viewer(self) -> Json:
        """Roots of one name are told apart by the way to them."""
        roots = dict.fromkeys(self._roots)
        names = Counter(root.name for root in roots)
        places = (root.name if names[root.name] == 1 else root.relative_to(self._top).as_posix() for root in roots)
        return {"mode": "folders", "name": "", "place": ", ".join(map(_text, places))}

    def jobs(self, namespaces: list[str]) -> tuple[list[tuple[Json, Json]], None]:
        return [(_job(key, folder), _ends(folder / METRICS)[0]) for key, folder in self._scan().items()], None

    def job(self, namespace: str, name: str) -> Json:
        folder = self._folders.get((namespace, name)) or self._scan().get((namespace, name))
        if folder is None or not folder.is_dir():
            raise ApiError(404, f"There is no output folder {namespace}/{name}.")
        return _job((namespace, name), folder)

    def rights(self, job: Json) -> Json:
        return {"suspend": False, "scale": False}

    def history(self, job: Json) -> Json:
        history = History()
        for event in _json_lines(_folder(job) / EVENTS):
            if event.get("reason") == "Restarting":
                history.mark("restart", event.get("step", 0), "Restarted")
            elif event.get("reason") == "Checkpoint":
                history.mark("checkpoint", event.get("step", 0), "Checkpoint")
        return _reader(_folder(job) / METRICS).view() | {"marks": history.marks}

    def samples(self, job: Json, step: int | None) -> Json:
        file = _folder(job) / SAMPLES
        if not (first := read_steps(file, 0, _LAST, max_lines=1)):
            return {"step": None, "steps": [], "lines": []}
        chosen = max(last_step(file, _LAST if step is None else step), first[0][0])
        lines = [pydantic_core.from_json(line) for _, line in read_steps(file, chosen, chosen)]
        return {"step": chosen, "range": [first[0][0], last_step(file, _LAST)], "lines": lines}

    def sample_lines(self, job: Json, first_step: int) -> tuple[Iterator[bytes], None]:
        return raw_lines_from(_folder(job) / SAMPLES, first_step), None

    def workers(self, job: Json) -> list[Json]:
        phase = job["status"].get("phase")
        state = "Running" if phase in (Phase.STARTING, Phase.RUNNING) else "Ended"
        logs = filter(None, (_LOG_NAME.fullmatch(log.stem) for log in _folder(job).glob("logs/*.log")))
        workers: list[Json] = [
            {"name": log[0], "role": log[1], "number": int(log[2]), "attempt": 0, "state": state, "node": ""}
            for log in logs
        ]
        return sorted(workers, key=lambda each: (each["role"] != "trainer", each["number"]))

    def placed(self, job: Json) -> None:
        return None

    def worker_name(self, job: Json, worker: WorkerId) -> str:
        return f"{worker.role}-{worker.number}"

    def events(self, job: Json) -> list[Json]:
        return [event | {"about": ""} for event in _json_lines(_folder(job) / EVENTS)[::-1][:MAX_EVENTS]]

    def log(self, job: Json, worker: str) -> str:
        if worker not in [each["name"] for each in self.workers(job)]:
            raise ApiError(404, f"The job has no log named {worker}.")
        lines = _tail(_folder(job) / "logs" / f"{worker}.log").splitlines(keepends=True)
        return b"".join(lines[-MAX_LOG_LINES:]).decode(errors="replace")

    def suspend(self, job: Json, suspended: bool) -> None:
        raise ApiError(409, "Ctrl-C suspends a local run, and the same `rljob run` resumes it.")

    def scale(self, job: Json, replicas: int) -> None:
        raise ApiError(409, "To scale a local run, stop it and run it again with --set generation.replicas=N.")

    def _scan(self) -> dict[tuple[str, str], Path]:
        folders = (folder for root in self._roots for folder in _output_folders(root, _MAX_DEPTH))
        self._folders = found = {(_text(self._place(folder)), _text(folder.name)): folder for folder in folders}
        return found

    def _place(self, folder: Path) -> str:
        """The path from the top folder to its parent, or for the top folder's own children that one's name."""
        if self._top not in folder.parents[1:]:
            return folder.parent.name or "root"
        way = folder.parent.relative_to(self._top).as_posix()
        return f"./{way}" if way == (self._top.name or "root") else way


def _output_folders(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        if any(entry.name in (STATUS, METRICS) for entry in entries):
            yield folder
        elif depth:
            for entry in entries:
                if entry.is_dir() and not entry.name.startswith("."):
                    yield from _output_folders(Path(entry.path), depth - 1)


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _folder(job: Json) -> Path:
    return Path(job["folder"])


def _job(key: tuple[str, str], folder: Path) -> Json:
    """A folder that `rljob run` did not write, such as a copy from a cluster, has no manifest and no status."""
    job, last = _json_file(folder / STATUS), _ends(folder / METRICS)[1]
    if not all(isinstance(job.get(part), dict) for part in ("metadata", "spec", "status")):
        record = _json_file(folder / RECORD)
        finished = record.get("finished")
        progress = {"totalSteps": last.get("step") if finished else None}
        created = format_time(folder.stat().st_mtime) if folder.exists() else None
        status = {"phase": Phase.SUCCEEDED if finished else "Unknown", "progress": progress}
        job = {"metadata": {"creationTimestamp": created, "uid": record.get("uid")}, "spec": {}, "status": status}
    elif job["status"].get("phase") not in (Phase.SUCCEEDED, Phase.FAILED, Phase.SUSPENDED) and not _is_locked(folder):
        message = "Its `rljob run` ended without warning. Run the same command again to resume."
        job["status"] |= {"phase": Phase.SUSPENDED, "reason": "Interrupted", "message": message, "readyReplicas": 0}
    if last:
        # The status may be behind the file, and after a resume it has no metrics until the next step.
        job["status"]["progress"] = job["status"].get("progress", {}) | {"step": last["step"], "metrics": last}
    uid = job["metadata"].get("uid") or hashlib.sha256(bytes(folder)).hexdigest()
    job["metadata"] |= {"namespace": key[0], "name": key[1], "uid": uid}
    job["status"]["outputUri"] = job["status"].get("outputUri") or _text(str(folder))
    return job | {"folder": str(folder)}


def _is_locked(folder: Path) -> bool:
    try:
        with (folder / ".lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _parsed(line: bytes) -> Json:
    with suppress(ValueError):
        if isinstance(value := pydantic_core.from_json(line), dict):
            return value
    return {}


def _tail(file: Path) -> bytes:
    with suppress(OSError), file.open("rb") as opened:
        opened.seek(max(0, opened.seek(0, os.SEEK_END) - MAX_LOG_BYTES))
        return opened.read(MAX_LOG_BYTES)
    return b""


def _json_file(file: Path) -> Json:
    return _parsed(_tail(file))


def _json_lines(file: Path) -> list[Json]:
    return list(filter(None, map(_parsed, _tail(file).splitlines())))


def _ends(metrics: Path) -> tuple[Json, Json]:
    """A file's glance and its last line."""
    try:
        stat = metrics.stat()
        return _skim(metrics, stat.st_size, stat.st_mtime_ns)
    except OSError:
        return {}, {}


@functools.lru_cache(maxsize=4096)
def _skim(metrics: Path, size: int, modified: int) -> tuple[Json, Json]:
    """Reads its end and a few lines spread over it, so that listing a thousand long runs stays quick."""
    with metrics.open("rb") as file:
        first = file.readline()
        spread = [first, *(_line_after(file, size * part // SPARKLINE_POINTS) for part in range(SPARKLINE_POINTS))]
        recent = _steps_of(_last_lines(file, size, RECENT_STEPS))
    outline, pace = Curves(_LAST), Curves(_LAST)
    outline.extend(_only(row, "reward", "loss") for row in (*_steps_of(spread), *recent[-2:]))
    pace.extend(_only(row, "step_seconds") for row in recent)
    return outline.glance() | {"stepSeconds": pace.glance()["stepSeconds"]}, recent[-1] if recent else {}


def _steps_of(lines: list[bytes]) -> list[Json]:
    rows = (_parsed(line) for line in lines if line.endswith(b"\n"))
    return [row for row in rows if type(row.get("step")) is int]


def _only(row: Json, *names: str) -> Json:
    return {name: row.get(name) for name in ("step", *names)}


def _last_lines(file: BinaryIO, size: int, count: int) -> list[bytes]:
    """So many whole lines, and one that is being written."""
    span = _TAIL_BYTES
    while True:
        file.seek(max(0, size - span))
        lines = file.read(min(span, size)).splitlines(keepends=True)
        if len(lines) > count + 1 or span >= min(size, _CHUNK_BYTES):
            return lines[-count - 1 :]
        span *= 4


def _line_after(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    file.readline()
    return file.readline()


class _CurveReader:
    """Reads only what was appended since the last time. A restart replaces the file, and then it starts over."""

    _offset: int
    _last_line: bytes
    _view: Json

    def __init__(self, metrics: Path) -> None:
        self._metrics, self._lock = metrics, threading.Lock()
        self._start_over()

    def view(self) -> Json:
        with self._lock:
            try:
                with self._metrics.open("rb") as file:
                    self._read(file)
            except OSError:
                self._start_over()
            self._view = self._view or History(self._curves).view()
            return self._view

    def _read(self, file: BinaryIO) -> None:
        file.seek(self._offset - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line:
            self._start_over()
            file.seek(0)
        while lines := file.readlines(_CHUNK_BYTES):
            torn = not lines[-1].endswith(b"\n")
            if whole := lines[: len(lines) - torn]:
                self._curves.extend(map(_parsed, whole))
                self._offset, self._last_line, self._view = self._offset + sum(map(len, whole)), whole[-1], {}
            if torn:
                return

    def _start_over(self) -> None:
        self._curves, self._offset, self._last_line, self._view = Curves(_MAX_POINTS), 0, b"", {}


_reader = functools.lru_cache(maxsize=_OPEN_JOBS)(_CurveReader)
