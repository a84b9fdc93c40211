"""Where a row's images stand in its text. While the row is taken apart, each is a mark in the text itself."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rljob_worker.core.records import Image, Row, Text
from rljob_worker.data.image_cells import IMAGE_COLUMNS, image_column, source_of
from rljob_worker.data.image_files import Surroundings
from rljob_worker.data.problems import BadRow
from rljob_worker.data.values import IMAGE_KEY, structured

MAX_IMAGES = 64
MAX_ROW_IMAGE_BYTES = 48 << 20
# Unicode keeps these for a program's own use. Between them is the number of an image, or none for the column's next.
MARK = re.compile("\ufdd1([0-9]*)\ufdd2")
_EMPTY = "\ufdd1\ufdd2"
# LLaVA's, LLaMA-Factory's and verl's files say so where the column's images go.
_TAGS = re.compile(r"\A(?:<image>\s?)+|(?:\s?<image>)+\Z")
_TEXTS = ("prompt", "completion", "chosen", "rejected")


class RowImages:
    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._sources: list[Any] = []
        self._written: dict[int, tuple[Any, Any]] = {}  # by `id`: a value of the record, and the source that it gives

    def mark(self, part: Any) -> str:
        """Equal images get equal marks, so that a pair's two transcripts share the turns that hold them."""
        source = source_of(part)
        self._written[id(part)] = part, source
        if source is None:
            return _EMPTY
        if source not in self._sources:
            self._sources.append(source)
        return f"\ufdd1{self._sources.index(source)}\ufdd2"

    def placed(self, row: Row, record: dict[str, Any], mapping: Mapping[str, str], replies: tuple[str, ...]) -> Row:
        """The row without marks, and with the images of its prompt and of the replies that are trained on."""
        column, items = image_column(record, mapping, self._surroundings.is_file)
        if not items and not self._written:
            return row
        if len(items) > MAX_IMAGES:
            raise _too_many(len(items))
        if None in map(source_of, items):
            raise BadRow(f"`{column}` holds an object that is no image. Give it `bytes` or `path`.")
        turns = {name: _turns(getattr(row, name), name) for name in ("prompt", *replies)}
        _fill([turn for each in turns.values() for turn in each], list(map(self.mark, items)), column)
        places, numbers = [], []
        for name, index, turn in ((n, i, turn) for n, each in turns.items() for i, turn in enumerate(each)):
            for found in MARK.finditer(turn["content"]):
                _check_place(name, turn["role"])
                places.append((name, index, len(MARK.sub("", turn["content"][: found.start()]))))
                numbers.append(int(found[1] or len(self._sources)))
                if len(numbers) > MAX_IMAGES:
                    raise _too_many(sum(len(MARK.findall(t["content"])) for each in turns.values() for t in each))
        texts = {name: _unmarked(getattr(row, name), turns.get(name)) for name in _TEXTS}
        columns = self._with_references(row.columns, numbers)
        if items:
            references = [self._reference(source_of(item), numbers) for item in items]
            for key in (key for key in columns if key.strip().lower() == column):
                columns[key] = references if column == "images" or _is_list(row.columns[key]) else references[0]
        images = tuple(self._read(numbers))
        return replace(row, **texts, columns=columns, images=images, image_places=tuple(places))

    def _read(self, numbers: list[int]) -> Iterator[Image]:
        size = 0
        for place, number in enumerate(numbers, 1):
            source = self._sources[number] if number < len(self._sources) else None
            image = self._surroundings.read(source, image_name(place, len(numbers)))
            if (size := size + len(image.data)) > MAX_ROW_IMAGE_BYTES:
                raise BadRow(f"its images are larger than {MAX_ROW_IMAGE_BYTES >> 20} MiB together. Scale them down.")
            yield image

    def _reference(self, source: Any, numbers: list[int]) -> dict[str, int] | None:
        number = self._sources.index(source)
        return {IMAGE_KEY: numbers.index(number)} if number in numbers else None

    def _with_references(self, value: Any, numbers: list[int]) -> Any:
        """So that no image is kept a second time, as text."""
        _, source = self._written.get(id(value), (None, None))
        if isinstance(source, bytes) or (isinstance(source, str) and source.startswith("data:")):
            reference = self._reference(source, numbers)
            return {"type": "image", "image": reference} if isinstance(value, dict) and "type" in value else reference
        if isinstance(value, dict):
            return {key: self._with_references(item, numbers) for key, item in value.items()}
        return [self._with_references(item, numbers) for item in value] if isinstance(value, list) else value


def image_name(place: int, count: int) -> str:
    return f"image {place}" if count > 1 else "its image"


def without_image_columns(row: Row) -> dict[str, Any]:
    """Its columns, but those that only refer to its images."""
    names = (name for name in row.columns if row.images and name.strip().lower() in IMAGE_COLUMNS)
    used = {name for name in names if IMAGE_KEY in str(row.columns[name])}
    return {name: cell for name, cell in row.columns.items() if name not in used} if used else row.columns


def _is_list(cell: Any) -> bool:
    return isinstance(structured(cell), list)


def _too_many(count: int) -> BadRow:
    return BadRow(f"has {count} images, over the limit of {MAX_IMAGES}. Remove some.")


def _turns(text: Text | None, name: str) -> list[dict[str, Any]]:
    if isinstance(text, list):
        return [dict(turn) for turn in text]
    return [{"role": "user" if name == "prompt" else "assistant", "content": text or ""}]


def _unmarked(text: Text | None, turns: list[dict[str, Any]] | None) -> Any:
    if text is None:
        return None
    clean = [turn | {"content": MARK.sub("", turn["content"])} for turn in turns or _turns(text, "")]
    return clean if isinstance(text, list) else clean[0]["content"]


def _fill(turns: list[dict[str, Any]], marks: list[str], column: str) -> None:
    """Puts the column's images into the empty image parts, or else at the start of the first user's turn, as TRL."""
    asking = [turn for turn in turns if turn["role"] == "user"]
    whole = "".join(turn["content"] for turn in turns)
    tags = sum(run.count("<image>") for turn in asking for run in _TAGS.findall(turn["content"]))
    if marks and tags and not MARK.search(whole):
        for turn in asking:
            turn["content"] = _TAGS.sub(lambda run: _EMPTY * run[0].count("<image>"), turn["content"])
    empty = sum(turn["content"].count(_EMPTY) for turn in turns)
    if empty and empty != len(marks):
        has = f"`{column}` has {len(marks)}" if marks else "it has no `image` or `images`"
        raise BadRow(f"its messages have places for {empty} images, but {has}. Give one image for each place.")
    if empty:
        remaining = iter(marks)
        for turn in turns:
            turn["content"] = re.sub(_EMPTY, lambda _: next(remaining), turn["content"])
    elif missing := "".join(mark for mark in marks if mark not in whole):
        if not asking:
            raise BadRow("has no user's turn for its images. Add one, or mark their places with image parts.")
        asking[0]["content"] = missing + asking[0]["content"]


def _check_place(name: str, role: str) -> None:
    if role == "assistant":
        raise BadRow("has an image in an assistant's turn, and a model writes none. Move it to a user's turn.")
    if name in ("chosen", "rejected"):
        raise BadRow(f"has an image in `{name}` alone. Both replies must see the same ones: put it into the prompt.")
