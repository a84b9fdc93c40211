"""A folder on a volume or in object storage. Names are relative to it, and are never read as patterns."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rljob_api.errors import UserError
from rljob_worker.weights.inventory import Checksum, FileEntry

CHUNK_BYTES = 8 << 20


class UnknownStorage(Exception):
    """No installed package opens URIs of this kind."""


class Store:
    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/") or "/"
        self.local = local_path(location)
        if self.local is not None:
            self._fs, self._root = LocalFileSystem(), str(self.local)
            return
        try:
            self._fs, self._root = fsspec.url_to_fs(self.location, use_listings_cache=False, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise UnknownStorage(str(error)) from None

    def within(self, name: str) -> "Store":
        return Store(f"{self.location}/{name}")

    def exists(self, name: str) -> bool:
        return bool(self._fs.exists(self._path(name)))

    def is_file(self, name: str) -> bool:
        return (self.local / name).is_file() if self.local else bool(self._fs.isfile(self._path(name)))

    def children(self, name: str = "") -> list[str]:
        try:
            paths = self._fs.ls(self._path(name), detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self._path(name))

    def files(self, name: str = "") -> list[str]:
        """Every file under a folder, relative to that folder."""
        folder = self._path(name) + "/"
        inside = (path for path in self._fs.find(folder) if path.startswith(folder))  # an empty one finds itself
        return [path.removeprefix(folder) for path in inside if not path.endswith("/")]

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._fs.cat_file(self._path(name)))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def reading(self, name: str) -> BinaryIO:
        return open(self._path(name), "rb") if self.local else self._fs.open(self._path(name), "rb")

    def describe(self, name: str, progress: Callable[[], None] = lambda: None) -> FileEntry:
        checksum = Checksum()
        with self.reading(name) as file:
            while chunk := file.read(CHUNK_BYTES):
                checksum.update(chunk)
                progress()
        return checksum.entry

    @contextmanager
    def writing(self, name: str, only_if_new: bool = False) -> Iterator[BinaryIO]:
        """The file appears whole, and durable, or not at all. `only_if_new` raises FileExistsError otherwise."""
        if self.local is None:
            file = self._fs.open(self._path(name), "xb" if only_if_new else "wb")
            try:
                yield file
            except BaseException:
                file.discard()
                file.closed = True  # or it would be uploaded when it is collected
                raise
            try:
                file.close()
            except OSError as error:
                # Servers differ in how they refuse a conditional write.
                raise FileExistsError(name) if only_if_new and self.exists(name) else error from None
            return
        path = self.local / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            (_link_new if only_if_new else os.replace)(partial, path)
            sync_to_disk(path.parent)
        finally:
            partial.unlink(missing_ok=True)

    def write(self, name: str, content: bytes, only_if_new: bool = False) -> None:
        with self.writing(name, only_if_new) as file:
            file.write(content)

    def copy_from(self, source: "Store", name: str, progress: Callable[[], None] = lambda: None) -> None:
        with source.reading(name) as original, self.writing(name) as copy:
            while chunk := original.read(CHUNK_BYTES):
                copy.write(chunk)
                progress()

    def remove(self, name: str) -> None:
        """A file, or a folder with all that it holds. It need not exist."""
        if self.local and (self.local / name).is_dir() and not (self.local / name).is_symlink():
            shutil.rmtree(self.local / name, ignore_errors=True)
            return
        for path in [self._path(name)] if self.local else self._fs.find(self._path(name)):
            with suppress(FileNotFoundError):
                self._fs.rm_file(path)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")


@contextmanager
def usable(field: str, location: str) -> Iterator[None]:
    """Around the first use of a place that the user named. An outage is a ConnectionError, and worth a retry."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UnknownStorage):
            fix = "Use a folder, or install the fsspec package for that storage."
        elif isinstance(error, PermissionError) or type(error).__name__.endswith("CredentialsError"):
            fix = "Give the job a user or credentials with access to it."
        elif isinstance(error, FileNotFoundError | FileExistsError | NotADirectoryError) or _is_read_only(error):
            fix = "Name a folder or a bucket that exists, and that the job may use."
        elif type(error).__name__.endswith(("ConnectionError", "TimeoutError")) and "://" in location:
            raise ConnectionError(f"{field}: {location} is out of reach: {error}") from None
        else:
            raise
        raise UserError(f"{field}: {location} cannot be used: {error}. {fix}", "StorageUnusable") from None


def _is_read_only(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno == errno.EROFS


def local_path(location: str) -> Path | None:
    """None for object storage."""
    location = location.removeprefix("file://")
    return None if "://" in location else Path(os.path.abspath(os.path.expanduser(location)))


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _link_new(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        # Not every volume has hard links.
        if target.exists():
            raise FileExistsError(target) from None
        os.replace(source, target)
