"""The limit on a row's size, which is applied while a file is read, so that no file can fill the memory."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TextIO

from rljob_worker.data.problems import DataError

MAX_ROW_CHARACTERS = 32 << 20
_CHUNK = 1 << 16


def too_large(where: str, fix: str = "Shorten it, or remove it.") -> DataError:
    return DataError(f"{where}: a row is larger than {MAX_ROW_CHARACTERS >> 20} MiB. {fix}")


class RowTooLarge(Exception):
    """Whoever knows the row's line adds it."""


class Lines:
    """A file's lines. It raises once more than the limit has been read since the last `end_of_row`."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._pending = file, 0

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self._stretches())

    def end_of_row(self, size: int) -> None:
        if size > MAX_ROW_CHARACTERS:
            raise RowTooLarge
        self._pending = 0

    def _stretches(self) -> Iterator[Iterable[str]]:
        """Counted in stretches, since a row may be millions of empty lines."""
        while text := self._file.read(_CHUNK):
            whole, newline, rest = text.rpartition("\n")
            self._count(whole + newline)
            yield io.StringIO(whole + newline, newline="\n")
            if rest:
                line = rest + self._file.readline(MAX_ROW_CHARACTERS + _CHUNK + 1)
                self._count(line)
                yield [line]

    def _count(self, text: str) -> None:
        self._pending += len(text)
        if self._pending > MAX_ROW_CHARACTERS + _CHUNK:
            raise RowTooLarge
