"""A run's own samples, each again with the row that it was drawn for."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rljob.checks.subject import Subject
from rljob_api.errors import UserError
from rljob_api.spec.agent import AGENT_REWARD
from rljob_worker.core.records import Episode, Example, Group, Row, Sample, Trace
from rljob_worker.data.json_file import read_json
from rljob_worker.data.loading import Data
from rljob_worker.data.unpacking import unpacked
from rljob_worker.output.lines import SAMPLES


class Line(BaseModel):
    """Of samples.jsonl, perhaps after a filter or a data frame."""

    step: int
    source: str
    row: int
    prompt: Any
    completion: str
    epoch: int | None = None
    split: str | None = None
    answer: Any = None
    reward: float | None = None
    rewards: dict[str, float | None] | None = None
    truncated: bool | None = None
    versions: list[int] | None = None
    messages: list[dict[str, Any]] | None = None
    ending: Any = None
    problem: str | None = None

    @property
    def is_held_out(self) -> bool:
        return self.split == "eval" if self.split else "answer" in self.model_fields_set  # release 0.1.0 has no split


@dataclass(frozen=True)
class Logged:
    path: Path  # a file of samples, or the output folder that has samples.jsonl
    step: int | None = None

    @property
    def file(self) -> Path:
        return self.path / SAMPLES if self.path.is_dir() else self.path

    def groups(self, subject: Subject) -> Iterator[tuple[Group, list[Line]]]:
        """With the lines that they were read from. The file is read once, since it may be a pipe."""
        lines = self._lines()
        if (first := next(lines, None)) is None:
            raise UserError(f"--samples: {self.file} has none{'' if self.step is None else f' of step {self.step}'}.")
        data = subject.tokenized()[0]  # rows are numbered after tokenizing, which may drop some
        runs = groupby(chain([first], lines), lambda line: (line.step, line.epoch, line.source, line.row))
        return (_group(list(same), data) for _, same in runs)

    def _lines(self) -> Iterator[Line]:
        try:
            with unpacked(self.file, str(self.file)) as file:
                for number, record in read_json(_WholeLines(file, json.detect_encoding(file.peek(4))), str(self.file)):
                    line = _checked(record, f"{self.file}, line {number}")
                    if self.step in (None, line.step):
                        yield line
        except UnicodeError:
            raise UserError(f"--samples: {self.file} is not UTF-8 text. Save it as UTF-8.") from None
        except OSError as error:
            fix = f"Name a job's output folder, its {SAMPLES} or a file in its evaluation/."
            raise UserError(f"--samples: cannot read {self.file}: {error.strerror}. {fix}") from None


class _WholeLines(io.TextIOWrapper):
    """Without the line that a running job is in the middle of."""

    def read(self, size: int | None = -1, /) -> str:
        line = self.readline()
        return line if line.endswith("\n") or line.rstrip().endswith(("}", "]")) else ""


def _checked(record: dict[str, Any], where: str) -> Line:
    try:
        return Line.model_validate(record)
    except ValidationError as error:
        cause = "{loc[0]}: {msg}".format(**error.errors()[0])
        raise UserError(f"--samples: {where}: is no line of a run's {SAMPLES} ({cause}).") from None


def _group(lines: list[Line], data: Data) -> tuple[Group, list[Line]]:
    return Group(Example(_row(lines[0], data), ()), tuple(map(_sample, lines))), lines


def _row(line: Line, data: Data) -> Row:
    dataset = data.eval.get(line.source) if line.is_held_out or not data.train else data.train
    row = dataset.row(line.row) if dataset and line.row in range(len(dataset)) else None
    if row is None or (row.source, row.prompt) != (line.source, line.prompt):
        raise UserError(
            f"--samples: row {line.row} of {line.source} had another prompt in that run. Use its manifest and data, "
            "and change only the rewards."
        )
    return row


def _sample(line: Line) -> Sample:
    """Its tokens were not logged. What an environment or a program gave it stands."""
    episode, kept = None, {}
    if messages := line.messages:
        first = next((place for place, message in enumerate(messages) if "trained" in message), len(messages))
        episode = Episode(messages[:first], messages[first:], (), line.ending, 0, line.problem)
        kept = {name: value for name, value in (line.rewards or {}).items() if name == AGENT_REWARD}
    trace = Trace.completing([], [], [], line.versions or [])
    return Sample((trace,), bool(line.truncated), line.completion, kept, episode)
