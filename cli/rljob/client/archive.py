"""A job's local files as a tar archive. It is made as it is read, and is the same whenever the files are."""

import hashlib
import os
import tarfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Self

from rljob_api.bundle import TREE, WORKING_DIRECTORY
from rljob_api.errors import ManifestError, UserError

_CHUNK_BYTES = 256 << 10


@dataclass(frozen=True)
class _Member:
    name: str
    file: Path
    size: int
    mode: int
    modified: int  # not in the archive; with it, a digest is remembered only while it holds


@dataclass(frozen=True)
class Archive:
    working_directory: str
    members: tuple[_Member, ...]

    @classmethod
    def of(cls, folder: Path, paths: Collection[str]) -> Self:
        """It has as many of the folders above `folder` as the paths lead up, so that none of them needs changing."""
        up = max(PurePosixPath(path).parts.count("..") for path in paths)
        within = "/".join(folder.parts[1:][-up:]) if up else "."
        members = {}
        for path in paths:
            name, stat = os.path.normpath(f"{TREE}/{within}/{path}"), (folder / path).stat()
            mode = 0o755 if stat.st_mode & 0o100 else 0o644
            members[name] = _Member(name, folder / path, stat.st_size, mode, stat.st_mtime_ns)
        return cls(within, tuple(members[name] for name in sorted(members)))

    @property
    def digest(self) -> str:
        return _measured(self)[0]

    @property
    def size(self) -> int:
        return _measured(self)[1]

    def chunks(self) -> Iterator[bytes]:
        """Raises in place of the last one if the files are no longer those of the digest."""
        sha256, last = hashlib.sha256(), b""
        for chunk in _chunks(self):
            if last:
                yield last
            sha256.update(last := chunk)
        if sha256.hexdigest() != self.digest:
            raise UserError("Local files changed while they were being copied. Submit the job again.")
        yield last


@cache
def _measured(archive: Archive) -> tuple[str, int]:
    """Once for all the runs of a sweep."""
    sha256, size = hashlib.sha256(), 0
    for chunk in _chunks(archive):
        sha256.update(chunk)
        size += len(chunk)
    return sha256.hexdigest(), size


def _chunks(archive: Archive) -> Iterator[bytes]:
    place = os.fsencode(archive.working_directory)
    yield _header(WORKING_DIRECTORY, len(place), 0o644) + place + _padding(len(place))
    for member in archive.members:
        yield _header(member.name, member.size, member.mode)
        left = member.size
        try:
            with member.file.open("rb") as file:
                while chunk := file.read(min(left, _CHUNK_BYTES)):
                    left -= len(chunk)
                    yield chunk
        except OSError as error:
            raise ManifestError(f"{member.file} cannot be read: {error.strerror}.") from None
        if left:
            raise UserError(f"{member.file} changed while it was being read. Submit the job again.")
        yield _padding(member.size)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _header(name: str, size: int, mode: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size, info.mode = size, mode
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
