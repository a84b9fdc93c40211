"""Finds the files, or the hub dataset, that a source names, and streams their records."""

import glob
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import urlsplit

import fsspec

from rljob_api.errors import suggest
from rljob_api.spec.data import SUFFIXES, DataSource, DataSpec
from rljob_worker.data.files import Records, read_file
from rljob_worker.data.problems import DataError
from rljob_worker.data.shapes import KNOWN_COLUMNS
from rljob_worker.data.values import ArrowRecord, plain

Role = Literal["train", "eval"]

# In order of preference, when a source names no split.
_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "val", "dev", "eval", "test")}
_ROWS_AT_ONCE = 10_000
_DATASETS_FOLDER_MARKS = ("dataset_dict.json", "state.json")


@dataclass(frozen=True)
class Source:
    spec: DataSource
    role: Role
    field: str  # its place in the manifest
    name: str

    def records(self) -> Records:
        """Each record with its file and line, in order."""
        return islice(self._records(), self.spec.limit)

    def _records(self) -> Records:
        path = self.spec.path if self.spec.is_url else os.path.expanduser(self.spec.path)
        on_hub = not self.spec.is_url and not self.spec.is_local and not os.path.exists(path)
        saved = any(Path(path, mark).is_file() for mark in _DATASETS_FOLDER_MARKS)
        if on_hub or saved or (self.spec.subset and os.path.isdir(path)):
            yield from self._from_datasets(path, saved)
            return
        if self.spec.subset or self.spec.revision:
            raise DataError(f"{self.field}: subset and revision are for hub datasets, not for files. Remove them.")
        headers = {*KNOWN_COLUMNS, *(column.strip().lower() for column in self.spec.columns.values())}
        with self._explained():
            system: Any
            system, root = fsspec.core.url_to_fs(path) if self.spec.is_url else (_LocalFiles(), path)
            files = self._files(system, root)
        for file in files:
            shown = _without_secrets(system.unstrip_protocol(file)) if self.spec.is_url else file
            with self._explained(), self._local(system, file) as local:
                yield from read_file(local, shown, headers)

    def _files(self, system: Any, root: str) -> list[str]:
        if self.spec.path.startswith(("http://", "https://")) or system.isfile(root):
            return [root]
        folder = system.isdir(root)
        found = sorted(filter(system.isfile, system.find(root) if folder else system.glob(root)), key=_natural)
        if folder:
            found = [file for file in found if _is_data(os.path.relpath(file, root))]
        if not found:
            raise FileNotFoundError
        return self._of_split(found, root) if folder or self.spec.split else found

    def _of_split(self, files: list[str], root: str) -> list[str]:
        """A file belongs to the split that is a word of its name or folder, so held-out rows are never trained on."""

        def named(split: str) -> list[str]:
            word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
            base = os.path.dirname(re.split(r"[*?\[]", f"{root}/")[0]) or "."
            return [file for file in files if word.search(os.path.relpath(file, base))]

        wanted = (self.spec.split,) if self.spec.split else _SPLITS[self.role]
        if chosen := next(filter(None, map(named, wanted)), None):
            return chosen
        if self.spec.split:
            names = ", ".join(os.path.basename(file) for file in files[:10])
            raise DataError(f"{self.field}.split: no file is named for `{self.spec.split}`. There are: {names}.")
        held_out = {file for split in _SPLITS["eval"] for file in named(split)}
        return [file for file in files if file not in held_out] or files

    @contextmanager
    def _local(self, system: Any, file: str) -> Iterator[Path]:
        if not self.spec.is_url:
            yield Path(file)
            return
        with tempfile.TemporaryDirectory(prefix="rljob-download-") as folder:
            system.get_file(file, f"{folder}/data")
            yield Path(folder, "data")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        shown = _without_secrets(self.spec.path) if self.spec.is_url else self.spec.path
        try:
            yield
        except FileNotFoundError:
            raise DataError(f"{self.field}.path: no data files at {shown}. {self._where_to_look()}") from None
        except DataError:
            raise
        except Exception as error:
            status = getattr(error, "status", None)
            cause = f"HTTP status {status}" if status else getattr(error, "strerror", None) or type(error).__name__
            if isinstance(error, PermissionError) or status in (400, 401, 403, 410):
                raise DataError(f"{self.field}.path: {shown} may not be read ({cause}). Check its access.") from None
            if not self.spec.is_url:
                raise
            if isinstance(error, ValueError | ImportError):
                raise DataError(f"{self.field}.path: cannot open {shown}: {error}") from None
            # Not the user's fault, so that the job is tried again.
            raise ConnectionError(f"{self.field}.path: cannot download {shown}: {cause}.") from None

    def _where_to_look(self) -> str:
        if self.spec.is_url:
            return "Check the address."
        path = Path(self.spec.path)
        near = [str(file) for file in islice(path.parent.glob("*"), 1000) if _is_data(file.name)]
        hint = suggest(self.spec.path, near)
        return hint if hint.startswith("Did") else "A relative path starts at the manifest's folder or at spec.files."

    def _from_datasets(self, path: str, saved: bool) -> Records:
        import datasets

        from rljob_worker.data.parquet_file import check_size

        spec = self.spec
        try:
            if saved:
                found = datasets.load_from_disk(path)
            else:
                found = datasets.load_dataset(path, spec.subset, split=spec.split, revision=spec.revision)
        except (FileNotFoundError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            kind = "folder" if os.path.isdir(path) else "hub dataset (there is no such file or folder)"
            raise DataError(f"{self.field}: cannot load {path} as a {kind}: {error}") from None
        except Exception as error:
            raise ConnectionError(
                f"{self.field}.path: there is no file or folder {path}, and the hub did not give it: {error}"
            ) from None
        if isinstance(found, dict):
            wanted = (spec.split,) if spec.split else (*_SPLITS[self.role], *(found if len(found) == 1 else ()))
            split = next((name for name in wanted if name in found), None)
            if split is None:
                raise DataError(f"{self.field}.split: {path} has no `{wanted[0]}`. {suggest(wanted[0], found)}")
            found = found[split]
        for start in range(0, len(found), _ROWS_AT_ONCE):
            some = found.select(range(start, min(start + _ROWS_AT_ONCE, len(found))))
            check_size(some.with_format("arrow")[:], path, start)
            for number, record in enumerate(some, start + 1):
                yield f"{path}, row {number}", ArrowRecord(plain(record))


class _LocalFiles:
    """fsspec's own does not follow links to folders, and mounted ConfigMaps are made of links."""

    isfile, isdir = staticmethod(os.path.isfile), staticmethod(os.path.isdir)

    def find(self, folder: str) -> list[str]:
        return self.glob(os.path.join(glob.escape(folder), "**"))

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)


def sources_of(data: DataSpec, role: Role) -> list[Source]:
    specs: list[DataSource] = getattr(data, role)
    taken = {spec.name for spec in specs}
    sources = []
    for index, spec in enumerate(specs):
        candidates = (spec.default_name + (f"-{n}" if n > 1 else "") for n in range(1, len(specs) + 2))
        name = spec.name or next(candidate for candidate in candidates if candidate not in taken)
        taken.add(name)
        sources.append(Source(spec, role, f"spec.data.{role}[{index}]", name))
    return sources


def _is_data(relative: str) -> bool:
    """Text files in a folder are taken for notes; name them with a glob to read them."""
    path = PurePosixPath(relative.lower().removesuffix(".gz"))
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    return path.suffix in SUFFIXES and path.suffix != ".txt" and not hidden and not path.name.startswith("dataset_info")


def _natural(name: str) -> list[str | int]:
    """So that part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
