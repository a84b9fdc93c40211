"""Tokenized rows in a folder, read one at a time, so that memory does not grow with their number.

A cache of the `datasets` library does grow: it maps its files, so the rows that were read count as resident, and it
keeps an index of their batches. It also takes about three times as long to write.
"""

import bisect
import json
import os
import shutil
import struct
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import NDArray

from rljob_worker.core.records import Example, Row, Tokens
from rljob_worker.data.image_files import ImageStore
from rljob_worker.data.notes import Notes
from rljob_worker.data.problems import DataError
from rljob_worker.data.rows import ReportActivity, stored_row

CACHE_VARIABLE = "RLJOB_DATA_CACHE"
FILES = ("examples", "tokens", "offsets", "images", "counts", "warnings")
_UNUSED_SECONDS = 30 * 86400
# Where a row starts in `examples` and in `tokens`, and how many sequences it has. A last entry marks the ends.
_OFFSET = struct.Struct("<QQB")


class Dataset:
    """`Dataset()` has no rows. A copy in another process of the same machine reads the same folder."""

    def __init__(self, folder: Path | None = None, fingerprint: str = "") -> None:
        self.folder, self.fingerprint = folder, fingerprint
        self._length = 0
        self.counts: dict[str, int] = {}
        self.warnings: list[str] = []
        if folder is not None:
            os.utime(folder)
            descriptors = [os.open(folder / name, os.O_RDONLY) for name in FILES[:4]]
            self._examples, self._tokens, self._offsets, self._images = descriptors
            for descriptor in descriptors:
                weakref.finalize(self, os.close, descriptor)
            self._length = os.fstat(self._offsets).st_size // _OFFSET.size - 1
            self.counts = json.loads((folder / "counts").read_text())
            self.warnings = json.loads((folder / "warnings").read_text())

    @property
    def has_images(self) -> bool:
        return bool(self.counts.get("images"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.folder, self.fingerprint)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(self._length))

    def __getitem__(self, index: int) -> Example:
        row = self.row(index)
        return Example(row, tuple(Tokens(ids.tolist(), mask.tolist(), row.images) for ids, mask in self.arrays(index)))

    def source_rows(self) -> dict[str, range]:
        """Sources are joined one after another. Those without rows are left out."""
        found, start = {}, 0
        while start < len(self):
            name = self.row(start).source
            end = bisect.bisect(range(len(self)), False, start, key=lambda row: self.row(row).source != name)
            found[name], start = range(start, end), end
        return found

    def row(self, index: int) -> Row:
        (start, _, _), (end, _, _) = self._bounds(index)
        return stored_row(json.loads(os.pread(self._examples, end - start, start)) | {"id": index}, self._images)

    def arrays(self, index: int) -> list[tuple[NDArray[np.int32], NDArray[np.bool_]]]:
        """The ids and the loss mask of each of the row's sequences."""
        (_, start, count), (_, end, _) = self._bounds(index)
        stored = bytearray(os.pread(self._tokens, end - start, start))  # writable, as torch wants
        ends = np.frombuffer(stored, np.int32, count)
        ids = np.frombuffer(stored, np.int32, ends[-1], ends.nbytes)
        mask = np.frombuffer(stored, np.bool_, ends[-1], ends.nbytes + ids.nbytes)
        return [(ids[first:last], mask[first:last]) for first, last in pairwise((0, *ends))]

    def _bounds(self, index: int) -> Iterator[tuple[int, ...]]:
        if not 0 <= index < self._length:
            raise IndexError(f"there is no row {index} among {self._length}")
        return _OFFSET.iter_unpack(os.pread(self._offsets, 2 * _OFFSET.size, index * _OFFSET.size))


def write_dataset(folder: Path, examples: Iterable[Example], counts: dict[str, int], notes: Notes) -> None:
    """`counts` and `notes` are read after the examples, which may add to them."""
    with ExitStack() as stack:
        rows, tokens, offsets, images = (stack.enter_context((folder / name).open("wb")) for name in FILES[:4])
        store, row_start, tokens_start = ImageStore(images), 0, 0
        for example in examples:
            offsets.write(_OFFSET.pack(row_start, tokens_start, len(example.sequences)))
            fields = vars(example.row) | {"images": list(map(store.add, example.row.images))}
            row_start += rows.write(json.dumps(fields, separators=(",", ":")).encode())
            tokens_start += tokens.write(_stored(example.sequences))
        offsets.write(_OFFSET.pack(row_start, tokens_start, 0))
        for written in (rows, tokens, offsets, images):
            written.flush()
            os.fsync(written.fileno())
    (folder / "counts").write_text(json.dumps(counts))
    (folder / "warnings").write_text(json.dumps(notes.warnings()))


def _stored(sequences: Sequence[Tokens]) -> bytes:
    """Where each sequence ends, then all ids, then all masks."""
    ends = array("i", accumulate(len(tokens.ids) for tokens in sequences))
    ids = (np.asarray(tokens.ids, np.int32).data for tokens in sequences)
    return b"".join((ends, *ids, *(bytes(tokens.loss_mask) for tokens in sequences)))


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
