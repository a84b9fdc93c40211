"""Tells a file's format from its content, and streams its records."""

import io
import json
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

from rljob_worker.data.csv_file import read_csv
from rljob_worker.data.json_file import read_json
from rljob_worker.data.problems import DataError
from rljob_worker.data.row_limit import Lines, RowTooLarge, too_large
from rljob_worker.data.unpacking import unpacked

# Where each record is, in words, and the record.
Records = Iterator[tuple[str, dict[str, Any]]]

_NOT_DATA = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    **dict.fromkeys(
        (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", *(b"BZh%d1AY&SY" % level for level in range(1, 10))),
        "compressed with zstd, xz or bzip2. Unpack it, or use gzip",
    ),
    b"version https://git-lfs": "a Git LFS pointer. Fetch its content with `git lfs pull`",
    b"<!DOCTYPE": "a web page. Use the address of the raw file",
    b"<!doctype": "a web page. Use the address of the raw file",
}


def read_file(path: Path, name: str, headers: Collection[str]) -> Records:
    """`name` is for messages. A table's header is the first line with one of `headers`."""
    with unpacked(path, name) as file:
        try:
            start = file.read(4096)
            file.seek(0)
            if start.startswith(b"PAR1"):
                from rljob_worker.data.parquet_file import read_parquet

                yield from read_parquet(path, name)
            else:
                for line, record in _read_text(file, start, name, headers):
                    yield f"{name}, line {line}", record
        except UnicodeError as error:
            raise DataError(f"{name}: cannot be decoded ({error}). Save it as UTF-8.") from None


def _read_text(file: Any, start: bytes, name: str, headers: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for mark, what in _NOT_DATA.items():
        if start.startswith(mark):
            raise DataError(f"{name}: is {what}.")
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    # Bytes that are not UTF-8 pass as surrogates, and are reported with the row that holds them.
    text = io.TextIOWrapper(file, json.detect_encoding(start), errors="surrogateescape")
    head = start.decode(text.encoding, errors="ignore")
    if suffix == ".parquet":
        raise DataError(f"{name}: does not start as a Parquet file does. Fetch or write it again.")
    if "\0" in head:
        line = head.count("\n", 0, head.index("\0")) + 1
        raise DataError(f"{name}, line {line}: has a NUL byte, so it is not plain text. Save it as UTF-8.")
    if suffix == ".txt":
        return _read_lines(text, name)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and head.lstrip()[:1] in "{["):
        return read_json(text, name)
    return read_csv(text, name, headers)


def _read_lines(file: TextIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    lines, number = Lines(file), 1
    try:
        for line in lines:
            if not line.isspace():
                lines.end_of_row(len(line) - 1)
                yield number, {"text": line.rstrip("\n")}
            number += 1
    except RowTooLarge:
        raise too_large(f"{name}, line {number}") from None
