"""The values in a record's cells."""

import ast
import json
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

from rljob_worker.data.problems import BadRow

# Unicode keeps these for a program's own use. The text on the two sides of a seam is tokenized apart.
SEAM, IMAGE_PLACE = "\ufdd0", "\ufdd1"
# In a row's columns, an object with this key stands for the row's image of that number.
IMAGE_KEY = "rljob_image"


class ArrowRecord(dict[str, Any]):
    """Arrow gives each object of a column the keys of all the others, as nulls, so its nulls say nothing."""


class TypedNumber(float):
    """A number that remembers its spelling, so that a ground truth of 1.50 does not become 1.5."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def plain(value: Any) -> Any:
    """A value from Arrow as one that JSON can hold, or bytes that are no text. NaN is pandas' empty cell."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        try:
            return value if b"\0" in value else value.decode()
        except UnicodeDecodeError:
            return value
    return value if value is None or isinstance(value, str | int) else str(value)


def structured(cell: Any) -> Any:
    """A list or an object that is kept as text, in JSON or as pandas writes it. Any other value stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                return json.loads(json.dumps(parse(cell.strip())))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def as_on_a_cluster(settings: dict[str, Any]) -> dict[str, Any]:
    """The API server sorts every map by its keys, so a local run does too."""
    return dict(json.loads(json.dumps(settings, sort_keys=True)))


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def with_images(value: Any, images: Sequence[Any]) -> Any:
    """With these in place of the references to a row's images."""
    if isinstance(value, dict) and IMAGE_KEY in value:
        return images[value[IMAGE_KEY]] if value[IMAGE_KEY] < len(images) else None
    if isinstance(value, dict):
        return {key: with_images(item, images) for key, item in value.items()}
    return [with_images(item, images) for item in value] if isinstance(value, list) else value


def with_places(text: Any, name: str, places: Sequence[Sequence[Any]], join: Callable[[list[str]], Any]) -> Any:
    """Each turn's content is cut where the row has an image in it, and `join` makes the new one of the pieces."""

    def content(whole: str, index: int) -> Any:
        cuts = [offset for part, turn, offset in places if (part, turn) == (name, index)]
        return join([whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)])

    if isinstance(text, str):
        return content(text, 0)
    return [turn | {"content": content(turn["content"], index)} for index, turn in enumerate(text)]


def as_flag(value: Any) -> bool | None:
    """True or false, also as a table spells them. None for anything else."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(
        str(value).strip().lower()
    )


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, TypedNumber):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    kind = "empty" if value is None else "a list" if isinstance(value, list) else "an object"
    raise BadRow(f"{name} must be text, but is {kind}.")


def by_lower_case(record: dict[str, Any]) -> dict[str, Any]:
    """Of names that differ only in case or padding, a filled one wins, and then the one that is already plain."""
    lowered: dict[str, Any] = {}
    for key, value in record.items():
        name = key.strip().lower()
        if lowered.get(name) is None or (name == key and value is not None):
            lowered[name] = value
    return lowered


def look_up(record: Any, path: str) -> Any:
    """The value of a column, in any letter case. Dots reach into objects and lists. Raises KeyError."""
    if isinstance(record, list):
        record = {str(index): item for index, item in enumerate(record)}
    if not isinstance(record, dict):
        raise KeyError(path)
    if path in record:
        return record[path]
    lowered = by_lower_case(record)
    if path.strip().lower() in lowered:
        return lowered[path.strip().lower()]
    first, dot, rest = path.partition(".")
    if not dot:
        raise KeyError(path)
    return look_up(look_up(record, first), rest)


def common_length(first: Any, second: Any) -> int:
    """How many characters or items two sequences start with in common."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
