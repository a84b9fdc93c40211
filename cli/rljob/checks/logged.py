"""A run's own samples, each again with the row that it was drawn for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from rljob.checks.subject import Subject
from rljob_api.errors import UserError
from rljob_api.spec.agent import AGENT_REWARD
from rljob_worker.core.records import Episode, Example, Group, Row, Sample, Trace
from rljob_worker.data.loading import Data
from rljob_worker.output.lines import SAMPLES

Line = dict[str, Any]
_NEEDED = ("step", "source", "row", "prompt", "completion")


@dataclass(frozen=True)
class Logged:
    path: Path  # a file of samples, or the output folder that has samples.jsonl
    step: int | None = None

    @property
    def file(self) -> Path:
        return self.path / SAMPLES if self.path.is_dir() else self.path

    def check(self) -> None:
        if next(self._lines(), None) is None:
            raise UserError(f"--samples: {self.file} has none{'' if self.step is None else f' of step {self.step}'}.")

    def groups(self, subject: Subject) -> Iterator[tuple[Group, list[Line]]]:
        """With the lines that they were read from. Rows are numbered after tokenizing, which may drop some."""
        data = subject.tokenized()[0]
        for _, same in groupby(self._lines(), lambda line: [line.get(key) for key in ("epoch", *_NEEDED[:3])]):
            lines = list(same)
            yield Group(Example(self._row(lines[0], data), ()), tuple(map(_sample, lines))), lines

    def _lines(self) -> Iterator[Line]:
        try:
            with self.file.open("rb") as file:
                for number, text in enumerate(file, 1):
                    if (line := _parsed(text)) is None and text.endswith(b"\n"):  # a running job's last may be torn
                        raise UserError(f"--samples: {self.file}, line {number}: is no line of a run's {SAMPLES}.")
                    if line and self.step in (None, line["step"]):
                        yield line
        except OSError as error:
            fix = f"Name a job's output folder, its {SAMPLES} or a file in its evaluation/."
            raise UserError(f"--samples: cannot read {self.file}: {error.strerror}. {fix}") from None

    def _row(self, line: Line, data: Data) -> Row:
        held_out = line.get("split") == "eval" if "split" in line else "answer" in line  # release 0.1.0 has no split
        dataset = data.eval.get(line["source"]) if held_out or not data.train else data.train
        row = dataset.row(line["row"]) if dataset and line["row"] in range(len(dataset)) else None
        if row is None or (row.source, row.prompt) != (line["source"], line["prompt"]):
            raise UserError(
                f"--samples: row {line['row']} of {line['source']} had another prompt in that run. Use its manifest "
                "and data, and change only the rewards."
            )
        return row


def _parsed(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and line.keys() >= set(_NEEDED) else None


def _sample(line: Line) -> Sample:
    """Its tokens were not logged. What an environment or a program gave it stands."""
    episode, kept = None, {}
    if messages := line.get("messages"):
        first = next((place for place, message in enumerate(messages) if "trained" in message), len(messages))
        episode = Episode(messages[:first], messages[first:], (), line["ending"], 0, line.get("problem"))
        kept = {name: value for name, value in line["rewards"].items() if name == AGENT_REWARD}
    trace = Trace.completing([], [], [], line.get("versions", []))
    return Sample((trace,), bool(line.get("truncated")), line["completion"], kept, episode)
