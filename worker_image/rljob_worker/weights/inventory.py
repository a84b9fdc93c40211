"""The list of a model folder's files with their checksums. Written last, it says that the folder is whole."""

from pathlib import Path
from typing import Annotated, Self

import xxhash
from pydantic import Field, ValidationError

from rljob_api.protocol import Message

INVENTORY_FILE = "manifest.json"
CHUNK_BYTES = 1 << 22

# Inventories come over the network, so a name must not be able to leave its folder.
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][^/\\\x00]*$", max_length=255)]


class BrokenWeights(Exception):
    """A folder or a transfer does not match its inventory."""


class FileEntry(Message):
    size: int
    # This guards against accidents, and runs on every weight at every step: it is several times quicker than SHA-256.
    xxh3_128: str = Field(alias="xxh3_128")


class Checksum:
    """Of a file that arrives in pieces."""

    def __init__(self) -> None:
        self.size = 0
        self._hash = xxhash.xxh3_128()

    def update(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._hash.update(chunk)

    @property
    def entry(self) -> FileEntry:
        return FileEntry(size=self.size, xxh3_128=self._hash.hexdigest())


def describe_file(path: Path) -> FileEntry:
    checksum = Checksum()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum.update(chunk)
    return checksum.entry


class Inventory(Message):
    files: dict[FileName, FileEntry]

    @classmethod
    def of(cls, folder: Path) -> Self:
        paths = (path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith("."))
        return cls(files={path.name: describe_file(path) for path in paths if path.name != INVENTORY_FILE})

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / INVENTORY_FILE).read_bytes())
        except (OSError, ValidationError) as error:
            raise BrokenWeights(f"{folder / INVENTORY_FILE} is missing or cannot be read.") from error

    def write(self, folder: Path) -> None:
        (folder / INVENTORY_FILE).write_text(self.model_dump_json(indent=1))

    def check(self, name: str, found: FileEntry) -> None:
        if found != self.files[name]:
            raise BrokenWeights(f"{name} does not match its checksum: {found.size} of {self.files[name].size} bytes.")
