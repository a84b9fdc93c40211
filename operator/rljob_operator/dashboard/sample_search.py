"""Finds samples by their text or their prompt, a page at a time, so that a run of any length answers at once."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pydantic_core

from rljob_operator.jobs.history import Json

PAGE_SAMPLES = 128
PAGE_BYTES = 32 << 20  # that are looked through

_TEXTS = ("prompt", "completion", "messages")
_NOT_TEXTS = ("role", "type", "id", "tool_call_id")
_SAME_IN_JSON = re.compile(r"[ !#-\[\]-~]+")


@dataclass(frozen=True)
class Search:
    text: str = ""  # in any case
    source: str | None = None  # with `row`, one prompt
    row: int | None = None

    def page(self, lines: Iterable[bytes]) -> Json:
        """The matching `lines` of whole steps, and the step to go on from as `next` if there are more."""
        found: list[Json] = []
        room, last_step = PAGE_BYTES, None
        for raw in lines:
            room -= len(raw)
            full = room < 0 or len(found) >= PAGE_SAMPLES
            if not (full or self._may_match(raw)) or (line := _parsed(raw)) is None:
                continue
            if full and last_step is not None and line["step"] > last_step:
                return {"lines": found, "next": line["step"]}
            last_step = line["step"]
            found += [line] if self._matches(line) else []
        return {"lines": found, "next": None}

    @cached_property
    def _clues(self) -> list[bytes]:
        longest = max(_SAME_IN_JSON.findall(self.text.lower()), key=len, default="")
        return [longest.encode(), b"" if self.row is None else b'"row": %d' % self.row]

    def _may_match(self, raw: bytes) -> bool:
        """Spares parsing most lines."""
        text, row = self._clues
        return row in raw and (not text or text in raw.lower())

    def _matches(self, line: Json) -> bool:
        if self.row is not None and (line.get("source"), line.get("row")) != (self.source, self.row):
            return False
        wanted = self.text.lower()
        return not wanted or any(wanted in text.lower() for text in _texts([line.get(key) for key in _TEXTS]))


def _parsed(raw: bytes) -> Json | None:
    with suppress(ValueError):
        if isinstance(line := pydantic_core.from_json(raw), dict) and type(line.get("step")) is int:
            return line
    return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _NOT_TEXTS]
    if isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, str):
        yield value
