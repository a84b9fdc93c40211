"""Recognises the ways in which a record gives images. It reads none, and needs no library."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from rljob_worker.data.column_names import KNOWN_COLUMNS
from rljob_worker.data.values import by_lower_case, look_up, structured

IMAGE_COLUMNS = ("images", "image")
_PART_TYPES = ("image", "image_url", "input_image")
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/4", "/9j/2", "R0lGOD", "UklGR")
_LIKE_AN_IMAGE = re.compile(r"(data:|https?://|file://)|.*\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)\s*$", re.I)


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in _PART_TYPES if part.get("type") else part.get("image") is not None


def source_of(value: Any) -> Any:
    """An image's bytes, data: URL or path. None for a part that only marks its place."""
    if isinstance(value, str) and value.startswith(_BASE64_STARTS):
        return f"data:;base64,{value}"
    if not isinstance(value, dict):
        return value or None
    for key in ("bytes", "base64", "data", "image", "image_url", "source", "url", "path"):
        if (found := source_of(value.get(key))) is not None:
            encoded = key in ("bytes", "base64", "data") and isinstance(found, str) and not found.startswith("data:")
            return f"data:;base64,{found}" if encoded else found
    return None


def image_column(
    record: dict[str, Any], mapping: Mapping[str, str], is_file: Callable[[str], bool] = lambda path: False
) -> tuple[str, list[Any]]:
    """Its name and its images. An `image` may also be a container's, so it must look like one unless it is mapped."""

    def is_image(item: Any) -> bool:
        source = source_of(item)
        return isinstance(source, bytes) or (
            isinstance(source, str) and bool(_LIKE_AN_IMAGE.match(source) or is_file(source))
        )

    cells = {"images": look_up(record, mapping["images"])} if "images" in mapping else by_lower_case(record)
    for name in IMAGE_COLUMNS:
        if cell := structured(cells.get(name)):
            items = [item for item in (cell if isinstance(cell, list) else [cell]) if _is_filled(item)]
            if "images" in mapping or any(map(is_image, items)):
                return name, items
    return "", []


def has_image_cell(record: dict[str, Any]) -> bool:
    """Whether or not it looks like an image."""
    cells = by_lower_case(record)
    return any(cells.get(name) and _is_filled(cells[name]) for name in IMAGE_COLUMNS)


def image_sources(record: dict[str, Any], mapping: Mapping[str, str]) -> list[Any]:
    """Of all its images, without making a row of it. Raises KeyError if it lacks a column that is mapped."""
    mapped = [look_up(record, theirs) for ours, theirs in mapping.items() if ours in KNOWN_COLUMNS]
    cells = [*mapped, *(cell for name, cell in by_lower_case(record).items() if name in KNOWN_COLUMNS)]
    turns = (turn for cell in map(structured, cells) if isinstance(cell, list) for turn in cell)
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content if is_image_part(part))
    return list(filter(None, map(source_of, [*parts, *image_column(record, mapping)[1]])))


def _is_filled(item: Any) -> bool:
    """Arrow writes a missing image as an object of nulls."""
    return any(value is not None for value in item.values()) if isinstance(item, dict) else item not in (None, "")
