"""Finds the files, or the hub dataset, that a source names, and streams their records.

The `datasets` library splits a folder otherwise: it trains on `Test.jsonl`, finds no training rows in `problems.jsonl`
beside `test.jsonl`, and reads `part-10` before `part-2`.
"""

import errno
import glob
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import urlsplit

from rljob_api.errors import suggest
from rljob_api.spec.data import SUFFIXES, DataSource, DataSpec
from rljob_worker.data.column_names import KNOWN_COLUMNS
from rljob_worker.data.files import Records, read_file
from rljob_worker.data.problems import DataError
from rljob_worker.runtime.outages import may_pass, wait_out

Role = Literal["train", "eval"]

# In order of preference, when a source names no split.
_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "val", "dev", "eval", "test")}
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

    @property
    def ignores_split(self) -> bool:
        """One file is read whole. The `datasets` library calls that its `train` split."""
        path, split = self.spec.path.lower().removesuffix(".gz"), (self.spec.split or "train").lower()
        return path.endswith(SUFFIXES) and not re.search(r"[*?\[]", path) and split != "train" and split not in path

    @property
    def is_for_the_library(self) -> bool:
        """Whether `datasets` loads it."""
        on_hub = not self.spec.is_url and not self.spec.is_local and not os.path.exists(self._path)
        return on_hub or self._is_saved or bool(self.spec.subset and os.path.isdir(self._path))

    @property
    def is_stored(self) -> bool:
        """Whether it is in object storage."""
        return self.spec.is_url and not self.spec.path.startswith(("http://", "https://"))

    def read_beside(self, where: str, path: str, most: int) -> bytes:
        """The first bytes of an object, from the folder of the stored file that `where` is in."""
        import fsspec

        system, _ = fsspec.core.url_to_fs(self.spec.path)
        scheme, _, file = where.rpartition(", ")[0].partition("://")
        address = f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(file), path))}"

        def fetch() -> bytes | None:
            with self._explained(), suppress(FileNotFoundError, IsADirectoryError):
                return bytes(system.cat_file(address, 0, most))
            return None

        if (content := wait_out(fetch)) is None:
            raise FileNotFoundError
        return content

    def local_files(self, base: Path) -> list[str]:
        """The files that a job which runs in `base` reads, in order. Raises FileNotFoundError if there are none."""
        return self._files(_LocalFiles(base), os.path.expanduser(self.spec.path))

    @property
    def _path(self) -> str:
        return self.spec.path if self.spec.is_url else os.path.expanduser(self.spec.path)

    @property
    def _is_saved(self) -> bool:
        return any(Path(self._path, mark).is_file() for mark in _DATASETS_FOLDER_MARKS)

    def _records(self) -> Records:
        if self.is_for_the_library:
            from rljob_worker.data.library import read_with_datasets

            yield from read_with_datasets(self._path, self._is_saved, self.spec, self.field, _SPLITS[self.role])
            return
        if self.spec.subset or self.spec.revision:
            raise DataError(f"{self.field}: subset and revision are for hub datasets, not for files. Remove them.")
        headers = {*KNOWN_COLUMNS, *(column.strip().lower() for column in self.spec.columns.values())}
        if self.spec.is_url:
            yield from self._downloaded_records(headers)
            return
        with self._explained():
            for file in self.local_files(Path()):
                yield from read_file(Path(file), file, headers)

    def _downloaded_records(self, headers: set[str]) -> Records:
        import fsspec

        def fetched(fetch: Callable[..., Any], *arguments: Any) -> Any:
            return wait_out(self._explained()(lambda: fetch(*arguments)))

        system, root = fetched(fsspec.core.url_to_fs, self.spec.path)
        for file in fetched(self._files, _StoredFiles(system), root) if self.is_stored else [root]:
            with tempfile.TemporaryDirectory(prefix="rljob-download-") as folder:
                fetched(system.get_file, file, f"{folder}/data")
                yield from read_file(Path(folder, "data"), _without_secrets(system.unstrip_protocol(file)), headers)

    def _files(self, place: "_LocalFiles | _StoredFiles", root: str) -> list[str]:
        kind = place.kind(root)
        if kind == "file":
            return [root]
        found = sorted(place.within(root) if kind else place.matching(root), key=_natural)
        if kind:
            found = [file for file in found if _is_data(os.path.relpath(file, root))]
        if not found:
            raise FileNotFoundError
        return self._of_split(found, root) if kind or self.spec.split else found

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
            if isinstance(error, PermissionError) or "Credentials" in cause or (status and not may_pass(status)):
                raise DataError(f"{self.field}.path: {shown} may not be read ({cause}). Check its access.") from None
            if not self.spec.is_url or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            if isinstance(error, ValueError | ImportError):
                raise DataError(f"{self.field}.path: cannot open {shown}: {error}") from None
            # Not the user's fault, so that it is waited for.
            raise ConnectionError(f"{self.field}.path: cannot download {shown}: {cause}.") from None

    def _where_to_look(self) -> str:
        if self.spec.is_url:
            return "Check the address."
        path = Path(self.spec.path)
        near = [str(file) for file in islice(path.parent.glob("*"), 1000) if _is_data(file.name)]
        hint = suggest(self.spec.path, near)
        return hint if hint.startswith("Did") else "A relative path starts at the manifest's folder or at spec.files."


@dataclass(frozen=True)
class _LocalFiles:
    """fsspec's own does not follow links to folders, and mounted ConfigMaps are made of links."""

    base: Path = Path()

    def kind(self, path: str) -> str | None:
        full = os.path.join(self.base, path)
        return "file" if os.path.isfile(full) else "directory" if os.path.isdir(full) else None

    def within(self, folder: str) -> list[str]:
        return self.matching(os.path.join(glob.escape(folder), "**"))

    def matching(self, pattern: str) -> list[str]:
        return [path for path in glob.glob(pattern, root_dir=self.base, recursive=True) if self.kind(path) == "file"]


@dataclass(frozen=True)
class _StoredFiles:
    """Never fsspec's isfile or exists, which take an outage for a file that is not there."""

    system: Any

    def kind(self, path: str) -> str | None:
        try:
            return str(self.system.info(path)["type"])
        except FileNotFoundError:
            return None

    def within(self, folder: str) -> list[str]:
        return list(self.system.find(folder))

    def matching(self, pattern: str) -> list[str]:
        return [path for path, info in self.system.glob(pattern, detail=True).items() if info["type"] == "file"]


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
