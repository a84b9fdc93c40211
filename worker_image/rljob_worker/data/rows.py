"""Reads and checks every row of some sources, and keeps them on disk. It needs no tokenizer."""

import hashlib
import json
import logging
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rljob_api.images import UNSEEN
from rljob_api.spec import RLJobSpec
from rljob_api.spec.agent import AgentSpec
from rljob_worker.core.records import Image, Row
from rljob_worker.data.code_tests import code_tests
from rljob_worker.data.conversations import ALL_PARTS, is_broken_conversation
from rljob_worker.data.environments import check_environment
from rljob_worker.data.image_cells import has_image_cell, image_column
from rljob_worker.data.image_files import ImageStore, Surroundings, upright_size
from rljob_worker.data.image_places import RowImages, image_name
from rljob_worker.data.notes import Notes
from rljob_worker.data.omissions import unused_columns
from rljob_worker.data.problems import BadRow, DataError
from rljob_worker.data.shapes import Shapes, as_understood, replies_of
from rljob_worker.data.sources import Source
from rljob_worker.data.tools import AS_TEXT, tools_of
from rljob_worker.data.values import as_flag, by_lower_case

log = logging.getLogger(__name__)

ReportActivity = Callable[[str], None]
IMAGE_ROWS_AT_ONCE = 50  # between signs of life
_MAX_WARNINGS = 5
_MAX_COLUMNS = 1000
_FILE_NAME = re.compile(r"\S+\.(txt|md|jinja2?|j2|prompt)")


def no_progress(activity: str) -> None:
    """For callers that nobody watches."""


@dataclass
class Lacking:
    """Counts the rows that a reward is for, and those of them that lack what it checks against."""

    rows: int = 0
    missing: int = 0
    first: str | None = None
    first_unscored: str | None = None  # no other reward is for it

    def add(self, row: Row, lacks: bool, alone: bool) -> None:
        self.rows += 1
        if lacks:
            self.missing += 1
            self.first = self.first or row.where
            self.first_unscored = self.first_unscored or (row.where if alone else None)

    @property
    def mistake(self) -> str | None:
        return self.first_unscored or (self.first if self.missing == self.rows else None)


class Rows:
    """Every row has every column of every source, as None where it had none, which is what TRL's functions expect."""

    def __init__(
        self, spec: RLJobSpec, sources: Sequence[Source], progress: ReportActivity = no_progress, blind: bool = False
    ) -> None:
        self._blind = blind and not spec.data.ignore_images
        self.counts: Counter[str] = Counter()
        self.lacking = {"math": Lacking(), "code": Lacking()}  # by the type of reward
        self.first_with_image: str | None = None
        self._first_lacking_image: str | None = None
        self.first_bad: str | None = None
        self.notes, self._kind = Notes(), spec.algorithm.row_kind
        if _FILE_NAME.fullmatch(spec.data.system_prompt or ""):
            self.notes.add("spec.data.systemPrompt: looks like a file's name, but is the prompt itself. Write it out.")
        self._drop_bad_rows = spec.data.bad_rows == "drop"
        self._rewards = spec.rewards
        self._has_other_signal = bool(spec.agent and spec.agent.gives_rewards) or spec.algorithm.name == "distill"
        self._columns: dict[str, None] = {}
        self._file = tempfile.TemporaryFile(prefix="rljob-rows-")  # noqa: SIM115
        self._image_file = tempfile.TemporaryFile(prefix="rljob-images-")  # noqa: SIM115
        self._images = ImageStore(self._image_file)
        self._meaning, self._content = hashlib.sha256(), hashlib.sha256()
        for source in sources:
            self._read(source, spec, progress, _read_by_others(source, sources))
        if self.first_with_image and self._first_lacking_image:
            self.notes.at(self._first_lacking_image)
            self.notes.add(
                "it seems to want an image but names none that exists, so the model gets only its text, as for any "
                "other such row. Set columns: {images: image} to make a missing file a bad row."
            )

    @property
    def fingerprint(self) -> str:
        """Of what the rows mean. Moving a file or saving it in another format does not change it."""
        return self._meaning.hexdigest()

    @property
    def checksum(self) -> str:
        """Of everything that they hold, their files' names included."""
        return self._content.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        for line in self._file:
            fields = json.loads(line)
            yield stored_row(fields | {"columns": self._columns | fields["columns"]}, self._image_file.fileno())

    def with_whole_images(self) -> Iterator[Row]:
        """Reading checks only an image's header. A job decodes it when it tokenizes, since that is cached."""
        for row in self:
            try:
                for place, image in enumerate(row.images, 1):
                    upright_size(image, image_name(place, len(row.images)))
            except BadRow as problem:
                self.reject(row.where, problem)
            else:
                yield row

    def close(self) -> None:
        self._file.close()
        self._image_file.close()

    def reject(self, where: str, problem: BadRow) -> None:
        """Follows data.badRows."""
        if not self._drop_bad_rows:
            raise DataError(f"{where}: {problem}") from None
        self.counts["bad"] += 1
        self.first_bad = self.first_bad or f"{where}: {problem}"
        if self.counts["bad"] <= _MAX_WARNINGS:
            log.warning("Dropped %s: %s", where, problem)

    def _read(self, source: Source, spec: RLJobSpec, progress: ReportActivity, used_elsewhere: set[str]) -> None:
        algorithm = spec.algorithm
        needs_prompt, agent_opens = algorithm.name != "rewardModel", bool(spec.agent and spec.agent.gives_rewards)
        shapes = Shapes(spec.data, algorithm.row_kind, source.spec.columns, needs_prompt, self.notes.add, agent_opens)
        before = self.counts["rows"]
        self.notes.at("")
        if source.ignores_split:
            self.notes.add(
                f"{source.field}.split: one file has no splits, so all of it is read. Remove it, or use limit."
            )
        for index, (where, record) in enumerate(source.records()):
            if index % (IMAGE_ROWS_AT_ONCE if self.first_with_image else 1000) == 0:
                progress(f"reading {where}")
            try:
                self.notes.at(where)
                images = None if self._blind or spec.data.ignore_images else RowImages(Surroundings(source, where))
                row = shapes.understand(record, self.counts["rows"], source.name, where, images)
                row = replace(row, split=source.role, rewards=source.spec.rewards)
                if self._blind and image_column(record, source.spec.columns)[1]:
                    self.notes.add(UNSEEN)
                if images and not row.images and (has_image_cell(record) or "<image>" in str(row.prompt)):
                    self._first_lacking_image = self._first_lacking_image or where
                if spec.agent:
                    self._check_for_agent(row, spec.agent)
                if self._is_wanted(row, labelled="label" in source.spec.columns):
                    self._add(row)
                    self._note_doubts(row, used_elsewhere)
            except BadRow as problem:
                self.reject(where, problem)
        if self.counts["rows"] == before:
            raise DataError(f"{source.field}.path: {source.name} has no usable rows. Add some, or remove the source.")

    def _check_for_agent(self, row: Row, agent: AgentSpec) -> None:
        check_environment(row, agent)
        if not agent.program and tools_of(by_lower_case(row.columns), row.padded):
            self.notes.add("the model sees the tools of spec.agent, and not those in the `tools` column.")

    def _is_wanted(self, row: Row, labelled: bool) -> bool:
        """A false label marks a bad example in KTO's files, but may be the right answer in a classifier's."""
        if labelled:
            if (wanted := as_flag(row.columns["label"])) is None:
                raise BadRow("its label is neither true nor false. Mend it, or remove `label` from columns.")
            if not wanted:
                self.notes.add("left out, since the label is false.")
            return wanted
        columns = by_lower_case(row.columns) if self._kind != "prompt" else {}
        for name in ("label", "kto_tag"):
            if str(columns.get(name)).strip().lower() == "false":
                fix = f"If that marks a bad example, leave those out with `columns: {{label: {name}}}`."
                self.notes.add(f"trained on although `{name}` is false. {fix}")
        return True

    def _note_doubts(self, row: Row, used_elsewhere: set[str]) -> None:
        replies = replies_of(row, self._kind)
        if any(map(is_broken_conversation, (row.prompt, *replies))):
            self.notes.add("a cell starts as a conversation but is not valid JSON, so it is taken as plain text.")
        if names := [name for name in unused_columns(row, replies) if name not in used_elsewhere]:
            fix = "Text that the model should see goes into data.promptTemplate, as {column}; never the answer."
            self.notes.add(f"these columns reach neither the tokens nor the loss: {{names}}. {fix}", *names)

    def _add(self, row: Row) -> None:
        line = _encoded(vars(row) | {"images": list(map(self._images.add, row.images))})
        kinds = {reward.type for reward in self._rewards if row.takes(reward.key)}
        for kind in kinds & self.lacking.keys():
            truth = row.answer if kind == "math" else code_tests(row.columns)
            self.lacking[kind].add(row, truth is None, alone=len(kinds) == 1 and not self._has_other_signal)
        self._file.write(line)
        self._content.update(line + b"".join(image.digest for image in row.images))
        self._meaning.update(_encoded({name: _as_written(part) for name, part in as_understood(row).items()}))
        if len(self._columns) < _MAX_COLUMNS:
            self._columns.update(dict.fromkeys(row.columns))
        self.counts["rows"] += 1
        self.counts["verbatim"] += row.verbatim
        self.first_with_image = self.first_with_image or (row.where if row.images else None)


def _read_by_others(source: Source, sources: Sequence[Source]) -> set[str]:
    """The columns that other sources take from the same rows."""

    def rows_of(each: Source) -> tuple[str | None, ...]:
        return each.spec.path, each.spec.subset, each.spec.split

    others = (each for each in sources if each is not source and rows_of(each) == rows_of(source))
    return {column.lower() for other in others for column in other.spec.columns.values()}


def stored_row(fields: dict[str, Any], image_file: int) -> Row:
    """Its `images` are each a start and a size in that file."""
    images = tuple(Image(os.pread(image_file, size, start)) for start, size in fields["images"])
    fields.update(images=images, image_places=tuple(map(tuple, fields["image_places"])))
    return Row(**fields)


def check_answers(rows: Rows) -> None:
    """A row without a ground truth is left to the other rewards. It is a mistake if there are none, or if all are."""
    answers, tests = rows.lacking["math"], rows.lacking["code"]
    if answers.mistake:
        raise DataError(
            f"{answers.mistake}: has no ground truth for the math reward ({answers.missing} of {answers.rows} rows "
            "have none). Put it in an `answer` column, or name its column with `columns: {answer: NAME}`."
        )
    if tests.mistake:
        raise DataError(
            f"{tests.mistake}: has no tests for the code reward ({tests.missing} of {tests.rows} rows have none). "
            "Put them in `tests`, or in `inputs` and `outputs`, or name their column with `columns: {tests: NAME}`."
        )


def _as_written(part: Any) -> Any:
    """Calls and parts count as their text, so that fingerprints in checkpoints do not depend on how they are read."""
    return list(map(_turn_as_written, part)) if isinstance(part, list) else part


def _turn_as_written(turn: Any) -> Any:
    for written, read in ((AS_TEXT, "tool_calls"), (ALL_PARTS, "reasoning_content")):
        if isinstance(turn, dict) and written in turn:
            return {key: value for key, value in turn.items() if key not in (written, read)} | {
                "content": turn[written]
            }
    return turn


def _as_text(binary: bytes) -> str:
    return binary.decode(errors="replace")


def _encoded(value: Any) -> bytes:
    try:
        return f"{json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_text)}\n".encode()
    except UnicodeEncodeError:
        raise BadRow("is not UTF-8 text. Save the file as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    except ValueError:
        raise BadRow("has a number that is too large. Put it in quotes.") from None
