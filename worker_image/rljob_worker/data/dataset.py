"""Tokenized rows in a folder, read one at a time, so that memory does not grow with their number."""

import json
import os
import shutil
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import filelock

from rljob_worker.core.records import Example, Row, Tokens
from rljob_worker.data.notes import Notes
from rljob_worker.data.problems import DataError
from rljob_worker.data.rows import ReportActivity

CACHE_VARIABLE = "RLJOB_DATA_CACHE"
FILES = ("examples", "offsets", "counts", "warnings")
_UNUSED_SECONDS = 30 * 86400
_OFFSET = struct.Struct("<Q")


class Dataset:
    """`Dataset()` has no rows. A copy in another process of the same machine reads the same folder."""

    def __init__(self, folder: Path | None = None, fingerprint: str = "") -> None:
        self.folder, self.fingerprint = folder, fingerprint
        self._length = 0
        self.counts: dict[str, int] = {}
        self.warnings: list[str] = []
        if folder is not None:
            os.utime(folder)
            self._examples, self._offsets = (os.open(folder / name, os.O_RDONLY) for name in ("examples", "offsets"))
            for descriptor in (self._examples, self._offsets):
                weakref.finalize(self, os.close, descriptor)
            self._length = os.fstat(self._offsets).st_size // _OFFSET.size - 1
            self.counts = json.loads((folder / "counts").read_text())
            self.warnings = json.loads((folder / "warnings").read_text())

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.folder, self.fingerprint)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, index: int) -> Example:
        if not 0 <= index < self._length:
            raise IndexError(f"there is no row {index} among {self._length}")
        (start,), (end,) = _OFFSET.iter_unpack(os.pread(self._offsets, 2 * _OFFSET.size, index * _OFFSET.size))
        fields, sequences = json.loads(os.pread(self._examples, end - start, start))
        tokens = (Tokens(ids, [loss for loss, length in runs for _ in range(length)]) for ids, runs in sequences)
        return Example(Row(**fields | {"id": index}), tuple(tokens))


def write_dataset(folder: Path, examples: Iterable[Example], counts: dict[str, int], notes: Notes) -> None:
    """`counts` and `notes` are read after the examples, which may add to them."""
    with (folder / "examples").open("wb") as file, (folder / "offsets").open("wb") as offsets:
        offsets.write(_OFFSET.pack(position := 0))
        for example in examples:
            sequences = [
                (tokens.ids, [(loss, len(list(run))) for loss, run in groupby(tokens.loss_mask)])
                for tokens in example.sequences
            ]
            position += file.write(json.dumps([vars(example.row), sequences], separators=(",", ":")).encode())
            offsets.write(_OFFSET.pack(position))
        for written in (file, offsets):
            written.flush()
            os.fsync(written.fileno())
    (folder / "counts").write_text(json.dumps(counts))
    (folder / "warnings").write_text(json.dumps(notes.warnings()))


def cache_root() -> Path:
    root = Path(os.environ.get(CACHE_VARIABLE) or Path.home() / ".cache/rljob/data").absolute()
    with _writing_to(root):
        root.mkdir(parents=True, exist_ok=True)
    return root


def cached_folder(key: str, fill: Callable[[Path], None], progress: ReportActivity) -> Path:
    """One process fills the folder while any others wait. A later run finds it there."""
    root = cache_root()
    folder, lock = root / key, filelock.FileLock(root / f"{key}.lock")
    with _writing_to(root):
        while not lock.is_locked:
            with suppress(filelock.Timeout):
                lock.acquire(timeout=1)
            progress("tokenizing the data")
    partial = root / f"{key}.partial"
    try:
        if not folder.is_dir():
            _remove_unused(root)
            partial.mkdir(exist_ok=True)
            fill(partial)
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
    return folder


@contextmanager
def _writing_to(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot write to {root}: {error.strerror}. Set {CACHE_VARIABLE} to a folder.") from None


def _remove_unused(root: Path) -> None:
    for examples in root.glob(f"{'[0-9a-f]' * 64}*/examples"):
        with suppress(OSError):
            if examples.parent.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(examples.parent)
