"""Streams the objects of JSON Lines, of a JSON array, or of objects that simply follow each other."""

import json
import re
from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TextIO

from rljob_worker.data import row_limit
from rljob_worker.data.problems import DataError
from rljob_worker.data.values import TypedNumber

_DECODER = json.JSONDecoder(parse_float=TypedNumber, parse_constant=lambda _: None)
# Files joined with `cat` have byte-order marks in the middle.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_WRAPPERS = ("data", "rows", "records", "examples", "train")
_CHUNK = 1 << 16
_LONG_ROW = 1 << 20
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ALL_BUT_BRACES = bytes(set(range(256)) - set(b"{}"))


def read_json(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    scanner = _Scanner(file, name)
    opened_at = None
    first = True
    while character := scanner.peek():
        line = scanner.line
        if character == ("[" if opened_at is None else "]"):
            opened_at = line if opened_at is None else None
            scanner.advance(scanner.position + 1)
        elif character == "{":
            record = scanner.decode()
            whole_file = first and not scanner.peek()
            yield from ((line, row) for row in (_unwrapped(record) if whole_file else [record]))
        else:
            found = scanner.text[scanner.position :][:40].partition("\n")[0]
            raise DataError(f'{name}, line {line}: a row must be an object such as {{"prompt": ...}}, not {found!r}.')
        first = False
    if opened_at is not None:
        raise DataError(f"{name}, line {opened_at}: this [ is never closed. The file may have been cut short.")


def _unwrapped(record: dict[str, Any]) -> list[dict[str, Any]]:
    for rows in map(record.get, _WRAPPERS):
        if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows):
            return rows
    return [record]


class _Scanner:
    """Holds little more than one row of the file, however that is broken into lines."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self.text, self.position, self.line = "", 0, 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Moves to the next character that matters. At the end there is none."""
        while True:
            if gap := _BETWEEN_ROWS.match(self.text, self.position):
                self.advance(gap.end())
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def decode(self) -> dict[str, Any]:
        while True:
            try:
                record: dict[str, Any]
                record, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not may_go_on or not self._read_more():
                    raise self._invalid(error) from None
                self._read_to_end_of_long_row()
            except (ValueError, RecursionError):
                raise DataError(
                    f"{self._name}, line {self.line}: is nested too deeply, or has a number of thousands of digits."
                ) from None
            else:
                self.advance(end)
                return record

    def _read_to_end_of_long_row(self) -> None:
        """By counting braces, since the objects of a row that proves too large would take 30 times its size."""
        while len(self.text) > _LONG_ROW:
            outside_strings = _STRING.sub("", self.text).encode(errors="replace")
            steps = array("b", outside_strings.translate(bytes.maketrans(b"{}", b"\x01\xff"), _ALL_BUT_BRACES))
            if 0 in accumulate(steps) or not self._read_more():
                return

    def _read_more(self) -> bool:
        held = len(self.text) - self.position
        if held >= row_limit.MAX_ROW_CHARACTERS:
            fix = "Write one object for each row, as JSON Lines or in a plain array."
            raise row_limit.too_large(f"{self._name}, line {self.line}", fix)
        more = self._file.read(min(max(_CHUNK, held), row_limit.MAX_ROW_CHARACTERS - held))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> DataError:
        # In JSON Lines, a missing brace is noticed only on the next line.
        spans_lines = self.text[self.position + 1 : self.position + 2] == "\n"
        line = self.line + (self.text.count("\n", self.position, error.pos) if spans_lines else 0)
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return DataError(f"{self._name}, line {line}: is not valid JSON ({cause}). Mend or remove the row.")
