"""torch.distributed.checkpoint over a Store, with every file hashed as it is written."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from rljob_api.errors import UserError
from rljob_worker.checkpoints.snapshot import Snapshot
from rljob_worker.output.store import Store
from rljob_worker.weights.inventory import Checksum, FileEntry

SignOfLife = Callable[[], None]


class _HashingStream(io.RawIOBase):
    def __init__(self, file: BinaryIO, progress: SignOfLife) -> None:
        self._file, self._progress = file, progress
        self.checksum = Checksum()
        self.error: Exception | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.checksum.size

    def write(self, data: Any) -> int:
        view: Any = memoryview(data).cast("B")
        try:
            self._file.write(view)
        except Exception as error:
            self.error = self.error or error
            raise
        self.checksum.update(view)
        self._progress()
        return len(view)


class Files(FileSystem):
    """One checkpoint's folder. torch names the files in it relative to the path `.`."""

    def __init__(self, store: Store, progress: SignOfLife) -> None:
        self._store, self._progress = store, progress
        self.digests: dict[str, FileEntry] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        if mode == "rb":
            with self._store.reading(str(path)) as file:
                yield file
            self._progress()
            return
        name = str(path).removesuffix(".tmp")  # a Store's files appear whole, so nothing needs renaming
        with self._store.writing(name) as file:
            stream = _HashingStream(file, self._progress)
            try:
                yield stream
            except Exception as error:
                # torch.save turns a failed write, such as a full disk, into an error about file positions.
                raise stream.error or error from None
        self.digests[name] = stream.checksum.entry

    def mkdir(self, path: Any) -> None:
        """A Store makes folders as it writes."""

    def rename(self, path: Any, new_path: Any) -> None:
        """The file was written under its final name."""

    def exists(self, path: Any) -> bool:
        """Only asked before writing, and every checkpoint has a new folder."""
        return False


class TensorReader(dcp.FileSystemReader):
    """Whole tensors, one at a time and without other ranks."""

    def __init__(self, files: Files) -> None:
        super().__init__(".")
        self.fs = files
        self._index = super().read_metadata()
        self.keys = list(self._index.state_dict_metadata)

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        """torch asks again for each load."""
        return self._index

    def read(self, key: str) -> torch.Tensor:
        stored: Any = self._index.state_dict_metadata[key]
        state = {key: torch.empty(stored.size, dtype=stored.properties.dtype)}
        with _first_failure():
            dcp.load(state, storage_reader=self, no_dist=True)
        return state[key]


def save_tensors(state: Snapshot, files: Files, group: dist.ProcessGroup | None) -> None:
    if state.copied:
        state.copied.synchronize()
    # Copying ahead is for tensors on a GPU, and these are in host memory already.
    writer = dcp.FileSystemWriter(".", sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files
    with _first_failure():
        dcp.save(dict(state), storage_writer=writer, process_group=group, no_dist=group is None)


def load_tensors(state: dict[str, Any], files: Files, group: dist.ProcessGroup | None) -> None:
    reader = dcp.FileSystemReader(".")
    reader.fs = files
    try:
        with _first_failure():
            dcp.load(state, storage_reader=reader, process_group=group, no_dist=group is None)
    except (RuntimeError, ValueError) as error:
        if not str(error).startswith(("Missing key", "Size mismatch")):
            raise
        message = f"The checkpoint does not fit this job's models: {error} Use the same models and backends."
        raise UserError(message, "CheckpointIncompatible") from None


@contextmanager
def _first_failure() -> Iterator[None]:
    """torch wraps the ranks' errors in one that is not even an Exception."""
    warnings.filterwarnings("ignore", "torch.distributed is (disabled, )?unavailable or uninitialized")
    try:
        yield
    except dcp.CheckpointException as failures:
        raise failures.failures[min(failures.failures)][0] from None
