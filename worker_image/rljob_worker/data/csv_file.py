"""Streams the rows of a table as spreadsheets save it. Every cell stays the text that was typed."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from rljob_worker.data.problems import DataError
from rljob_worker.data.values import MAX_ROW_CHARACTERS

_DELIMITERS = ",;\t|"
# With one column, spreadsheets that separate by semicolons do not quote commas, and others do not quote semicolons.
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 20


def read_csv(file: TextIO, name: str, headers: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    top = list(islice(lines, _MAX_TITLE_LINES))
    if not any(line.strip() for line in top):
        return
    skipped, delimiter = _find_header(top, headers)
    spaced = f"{delimiter} " in top[skipped]
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise DataError(
                f'{name}, line {line}: is not valid CSV ({error}). Close each quoted cell, and write a " in it as "".'
            ) from None
        names = [cell.strip("\ufeff\x1a").strip() for cell in cells]
        if not header:
            header = _checked(names, f"{name}, line {line}")
        elif any(names) and (names != header or len(header) == 1):  # files joined with `cat` repeat the header
            yield line, _record(header, cells, f"{name}, line {line}")


def _find_header(lines: list[str], headers: Collection[str]) -> tuple[int, str]:
    """The header's index, past any titles, and the delimiter that it uses."""
    filled = [
        (index, line)
        for index, line in enumerate(lines)
        if line.strip(f'{_DELIMITERS} "\n') and not re.match(r'"?sep=.', line, re.IGNORECASE)
    ] or [(0, lines[0])]
    splits = [(index, *_split(line)) for index, line in filled]
    known = (split for split in splits if any(cell.strip().lower() in headers for cell in split[2]))
    widest = max(splits[:5], key=lambda split: sum(bool(cell.strip()) for cell in split[2]))
    index, delimiter, _ = next(known, splits[0] if len(splits[0][2]) > 1 else widest)
    return index, delimiter


def _split(line: str) -> tuple[str, list[str]]:
    options = (
        (delimiter, next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True)))
        for delimiter in _NO_DELIMITER + _DELIMITERS
    )
    return max(options, key=lambda option: len(option[1]))


def _checked(header: list[str], where: str) -> list[str]:
    seen = set()
    for column in filter(None, header):
        if column in seen:
            raise DataError(f"{where}: two columns are named `{column}`. Rename one.")
        seen.add(column)
    return header


def _record(header: list[str], cells: list[str], where: str) -> dict[str, Any]:
    width = max((index + 1 for index, column in enumerate(header) if column), default=0)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        fix = "Add the missing ones" if len(cells) < width else "Put quotes around a cell that holds the separator"
        raise DataError(f"{where}: the header has {width} cells, but this row has {len(cells)}. {fix}.")
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}
