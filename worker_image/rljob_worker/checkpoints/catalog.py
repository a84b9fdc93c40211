"""The checkpoints in an output folder, and the last file of each, which commits it. No torch here."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError

from rljob_api.errors import UserError
from rljob_api.protocol import Message
from rljob_worker.output.record import CHECKPOINTS
from rljob_worker.output.store import Store
from rljob_worker.weights.inventory import FileEntry

FORMAT_VERSION = 1
COMMIT = "checkpoint.json"
STATE = "state.json"
TENSOR_INDEX = ".metadata"

_NAME = re.compile(r"step-(\d{1,18})-attempt-(\d{1,18})")


class Commit(Message):
    format_version: int = FORMAT_VERSION
    step: int
    files: dict[str, FileEntry]


class Damaged(Exception):
    """The checkpoint is there, but cannot be trusted."""


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    attempt: int  # in the name, so that attempts share no file that is being written

    @property
    def folder(self) -> str:
        return f"{CHECKPOINTS}/step-{self.step:06d}-attempt-{self.attempt}"

    def is_committed(self, store: Store) -> bool:
        return store.exists(f"{self.folder}/{COMMIT}")

    def commit(self, store: Store, files: dict[str, FileEntry]) -> None:
        store.write(f"{self.folder}/{COMMIT}", Commit(step=self.step, files=files).model_dump_json(indent=2).encode())

    def read_commit(self, store: Store) -> Commit:
        content = store.read(f"{self.folder}/{COMMIT}")
        if content is None:
            raise Damaged(f"it has no {COMMIT}, so it was never finished")
        try:
            version = json.loads(content)["formatVersion"]
            if isinstance(version, int) and version != FORMAT_VERSION:
                raise UserError(
                    f"{store.location}/{self.folder} has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}. Resume it with the release that wrote it.",
                    "CheckpointIncompatible",
                )
            commit = Commit.model_validate_json(content)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise Damaged(f"its {COMMIT} is not readable") from None
        if commit.step != self.step or not {STATE, TENSOR_INDEX} <= set(commit.files):
            raise Damaged(f"its {COMMIT} describes something else")
        return commit

    def check_file(self, store: Store, name: str, expected: FileEntry, progress: Callable[[], None]) -> None:
        """Storage that is out of reach is not damage, so its errors pass through."""
        try:
            found = store.describe(f"{self.folder}/{name}", progress)
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        if found != expected:
            raise Damaged(f"{name} is not what was written")

    def remove(self, store: Store) -> None:
        store.remove(f"{self.folder}/{COMMIT}")
        store.remove(self.folder)


def list_checkpoints(store: Store) -> list[Checkpoint]:
    """Newest first, finished or not."""
    names = filter(None, map(_NAME.fullmatch, store.children(CHECKPOINTS)))
    return sorted((Checkpoint(int(name[1]), int(name[2])) for name in names), reverse=True)
