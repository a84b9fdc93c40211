"""Reads metrics.jsonl and samples.jsonl. Their lines are in step order, so a step is found by bisection."""

import bisect
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rljob_api.protocol import MAX_REPLY_BYTES, Assignment
from rljob_worker.output.store import local_path

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"


def live_folder(assignment: Assignment) -> Path:
    """Where lines are appended. Object storage cannot append, so it gets copies of local files."""
    return local_path(assignment.output) or Path(assignment.scratch, "output")


def whole_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line with its step, up to the first that is torn."""
    for line in iter(file.readline, b""):
        try:
            step = int(json.loads(line)["step"])
        except (ValueError, KeyError, TypeError):
            return
        if line.endswith(b"\n"):
            yield step, line


def read_steps(path: Path, first: int, last: int, max_lines: int | None = None) -> list[tuple[int, bytes]]:
    """The lines of steps `first` to `last`, or as many of them as fit in a reply."""
    lines: list[tuple[int, bytes]] = []
    room = MAX_REPLY_BYTES - len("[]")
    with suppress(FileNotFoundError), path.open("rb") as file:
        _seek_line(file, _bisect(file, first))
        for step, line in whole_lines(file):
            room -= len(line) + len(",")
            if step > last or len(lines) == max_lines or room < 0:
                break
            lines.append((step, line))
    return lines


def raw_lines_from(path: Path, step: int) -> Iterator[bytes]:
    """The whole lines from a step on, unparsed, for a reader that passes over most of them."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        _seek_line(file, _bisect(file, step))
        yield from (line for line in file if line.endswith(b"\n"))


def last_step(path: Path, at_most: int) -> int:
    """The newest step that has a line, or -1."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if offset := _bisect(file, at_most + 1):
            return _step_at(file, offset - 1)
    return -1


def _bisect(file: BinaryIO, step: int) -> int:
    return bisect.bisect_left(range(file.seek(0, os.SEEK_END)), step, key=lambda offset: _step_at(file, offset))


def _step_at(file: BinaryIO, offset: int) -> int:
    _seek_line(file, offset)
    return next((step for step, _ in whole_lines(file)), sys.maxsize)


def _seek_line(file: BinaryIO, offset: int) -> None:
    """To the first line that starts at the offset or after it."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()
