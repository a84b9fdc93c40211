"""The identity of a run's inputs, as job.json and every checkpoint hold it. No torch here."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from rljob_api.protocol import Message
from rljob_api.status import Edit
from rljob_api.steering import is_steerable

_NOT_COMPARED = ("row_counts", "steered")


class Inputs(Message):
    """Identities go by content, so that a copy or a move changes none."""

    weights: dict[str, str] = Field({})  # by the model's field
    model_files: dict[str, str] = Field({})  # config, tokenizer and code, each as `FIELD: FILE`
    data: dict[str, str] = Field({})  # the fingerprint of spec.data.train, and of each source of spec.data.eval
    row_counts: dict[str, dict[str, int]] = Field({})  # which are part of those fingerprints
    code: dict[str, str] = Field({})  # by path, which starts at the working directory unless it is absolute
    settings: dict[str, Any] = Field({})  # those that give a checkpoint's position and adapters their meaning
    packages: dict[str, str] = Field({})
    steered: dict[str, int | float] = Field({})  # the settings that may be edited during a run


class Change(Message):
    """An input that was another from this step on."""

    step: int
    input: str
    was: Any
    now: Any


def differing(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def changes_between(old: Inputs, new: Inputs, step: int) -> list[Change]:
    parts = [(getattr(old, part), getattr(new, part)) for part in Inputs.model_fields if part not in _NOT_COMPARED]
    return [
        Change(step=step, input=key, was=before.get(key), now=after.get(key))
        for before, after in parts
        for key in differing(before, after)
    ]


def edits_among(changes: Iterable[Change]) -> list[Edit]:
    steered = (change for change in changes if is_steerable(change.input))
    return [Edit(step=change.step, field=change.input, was=change.was, now=change.now) for change in steered]


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
