"""Streams the rows of a table as spreadsheets save it. Every cell stays the text that was typed."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from rljob_worker.data import row_limit
from rljob_worker.data.problems import DataError
from rljob_worker.data.row_limit import Lines, RowTooLarge

_DELIMITERS = ",;\t|"
# With one column, spreadsheets that separate by semicolons do not quote commas, and others do not quote semicolons.
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES, _MAX_TITLE_CHARACTERS = 20, 1 << 15


def read_csv(file: TextIO, name: str, headers: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    header: list[str] = []
    for line, cells in _read_cells(Lines(file), name, headers):
        names = [cell.strip("\ufeff\x1a").strip() for cell in cells]
        if not header:
            header = _checked(names, f"{name}, line {line}")
        elif any(names) and (names != header or len(header) == 1):  # files joined with `cat` repeat the header
            yield line, _record(header, cells, f"{name}, line {line}")


def _read_cells(lines: Lines, name: str, headers: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2 * row_limit.MAX_ROW_CHARACTERS)  # so that the row's limit comes first
    rest, top, line = iter(lines), [], 1
    try:
        for text in islice(rest, _MAX_TITLE_LINES):
            top.append(text)
            if sum(map(len, top)) > _MAX_TITLE_CHARACTERS:
                break
            line += 1
        if not any(text.strip() for text in top):
            return
        skipped, delimiter = _find_header(top, headers)
        spaced, line = f"{delimiter} " in top[skipped], skipped + 1
        reader = csv.reader(chain(top[skipped:], rest), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        for cells in reader:
            if cells:
                lines.end_of_row(sum(map(len, cells)) + len(cells) - 1)
                yield line, cells
            line = skipped + reader.line_num + 1
    except RowTooLarge:
        raise row_limit.too_large(f"{name}, line {line}", "Shorten it, or close a quote that was left open.") from None
    except csv.Error as error:
        raise DataError(
            f'{name}, line {line}: is not valid CSV ({error}). Close each quoted cell, and write a " in it as "".'
        ) from None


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
