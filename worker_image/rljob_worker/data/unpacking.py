"""Opens a file that may be gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rljob_worker.data.problems import DataError


@contextmanager
def unpacked(path: Path, name: str) -> Iterator[Any]:
    with path.open("rb") as raw:
        try:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{name}: is a damaged gzip file ({error}). Fetch or write it again.") from None
