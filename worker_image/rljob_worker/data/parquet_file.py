"""Streams the rows of a Parquet file.

A few bytes of Parquet can unpack to gigabytes, and Arrow unpacks a page or a batch at once. So a file whose footer
does not rule that out is read by a child process with a cap on its memory.
"""

import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import pyarrow
import pyarrow.parquet

from rljob_worker.data import row_limit
from rljob_worker.data.problems import DataError
from rljob_worker.data.unpacking import unpacked
from rljob_worker.data.values import ArrowRecord, plain

MAX_UNPACKED_BYTES = 1536 << 20
_ROWS_AT_ONCE = 8

Batch = list[dict[str, Any]]


def read_parquet(path: Path, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with _opened(path, name) as table:
        is_small = _largest_possible_row(table.metadata) <= row_limit.MAX_ROW_CHARACTERS
    batches = _batches(path, name) if is_small else _batches_of_child(path, name)
    for number, record in enumerate((record for batch in batches for record in batch), 1):
        yield f"{name}, row {number}", ArrowRecord(record)


def check_size(batch: Any, name: str, rows_before: int) -> None:
    """For a batch or a table of Arrow's."""
    for index in range(len(batch)) if batch.nbytes > row_limit.MAX_ROW_CHARACTERS else ():
        if batch.slice(index, 1).nbytes > row_limit.MAX_ROW_CHARACTERS:
            raise row_limit.too_large(f"{name}, row {rows_before + index + 1}")


@contextmanager
def _opened(path: Path, name: str) -> Iterator[Any]:
    try:
        with unpacked(path, name) as file:
            # Buffered, because a row group may be the whole file.
            yield pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{name}: is a damaged Parquet file ({error}). Fetch or write it again.") from None


def _largest_possible_row(metadata: Any) -> int:
    """One row may hold all of a list column's further values, and each of them may repeat the column's longest."""

    def bound(group: Any) -> int:
        chunks = map(group.column, range(group.num_columns))
        return sum(c.total_uncompressed_size * max(1, c.num_values - group.num_rows + 1) for c in chunks)

    return max(map(bound, map(metadata.row_group, range(metadata.num_row_groups))), default=0)


def _batches(path: Path, name: str) -> Iterator[Batch]:
    with _opened(path, name) as table:
        done = 0
        try:
            for batch in table.iter_batches(batch_size=_ROWS_AT_ONCE, use_threads=False):
                check_size(batch, name, done)
                yield plain(batch.to_pylist())
                done += len(batch)
        except MemoryError:
            fix = (
                f"It, or a page of rows near it, unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. "
                "Remove it, or write the file with a smaller row_group_size."
            )
            raise row_limit.too_large(f"{name}, at or after row {done + 1}", fix) from None


def _batches_of_child(path: Path, name: str) -> Iterator[Batch]:
    command = [sys.executable, "-P", "-m", __name__, str(path), name, str(MAX_UNPACKED_BYTES)]
    # Arrow's own allocator and each thread reserve address space far ahead of its use.
    variables = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | variables) as child:
        assert child.stdout
        try:
            while (message := pickle.load(child.stdout)) is not None:
                if isinstance(message, str):
                    raise DataError(message)
                yield message
        except (EOFError, pickle.UnpicklingError):
            raise RuntimeError(f"the process that read {name} ended with exit code {child.wait()}") from None
        finally:
            child.kill()


def _serve(path: str, name: str, budget: str) -> None:
    """Writes each batch, and then None or what is wrong."""
    cap = psutil.Process().memory_info().vms + int(budget)
    with suppress(ValueError):  # macOS has no such cap, and a lower one may be set already
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    problem = None
    try:
        for batch in _batches(Path(path), name):
            pickle.dump(batch, sys.stdout.buffer)
    except DataError as error:
        problem = str(error)
    pickle.dump(problem, sys.stdout.buffer)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
