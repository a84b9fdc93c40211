"""The values in a record's cells."""

import ast
import json
import math
import os
from typing import Any, Self

from rljob_worker.data.problems import BadRow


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
    """A value from Arrow as one that JSON can hold. NaN is how pandas writes an empty cell."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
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


def as_flag(value: Any) -> bool | None:
    """True or false, also as a table spells them. None for anything else."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(
        str(value).strip().lower()
    )


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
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
