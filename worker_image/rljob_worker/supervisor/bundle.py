"""Unpacks the local files that `rljob submit` has carried here."""

import hashlib
import os
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from rljob_api.bundle import BUNDLE_KEY, TREE, WORKING_DIRECTORY, bundle_path
from rljob_api.errors import UserError
from rljob_api.protocol import Assignment
from rljob_worker.output.store import CHUNK_BYTES, Store, usable
from rljob_worker.runtime.outages import wait_out, waiting_out_outages
from rljob_worker.runtime.reporting import Reporter

_FIX = "Submit the job again with `rljob submit`, under another --name."


def enter_bundle(digest: str, assignment: Assignment, reporter: Reporter) -> None:
    """Its working directory becomes this process's. The files of ConfigMaps are there too, and win."""
    folder, laid_out = Path(assignment.scratch, "bundle"), Path.cwd()
    place, name = assignment.output.rpartition("/")[0], bundle_path(digest)
    if (laid_out / BUNDLE_KEY).exists():
        place, name = str(laid_out), BUNDLE_KEY

    def fetch() -> None:
        with usable("spec.bundle", f"{place}/{name}"):
            try:
                with Store(place).reading(name) as file:
                    _unpack(_Hashed(file, lambda: reporter.progress("unpacking the job's files")), digest, folder)
            except FileNotFoundError:
                raise UserError(f"spec.bundle: {place}/{name} is gone. {_FIX}", "BundleNotFound") from None
            except tarfile.TarError as error:
                raise UserError(f"spec.bundle: {place}/{name} is damaged: {error}. {_FIX}", "InvalidBundle") from None

    with waiting_out_outages(reporter):
        wait_out(fetch)
    directory = folder / TREE / (folder / WORKING_DIRECTORY).read_text(encoding="utf-8")
    directory.mkdir(parents=True, exist_ok=True)
    for file in laid_out.iterdir():
        if file.name != BUNDLE_KEY and file.is_file():
            (directory / file.name).unlink(missing_ok=True)
            (directory / file.name).symlink_to(file)
    os.chdir(directory)


class _Hashed:
    def __init__(self, file: BinaryIO, progress: Callable[[], None]) -> None:
        self._file, self._progress, self.sha256 = file, progress, hashlib.sha256()

    def read(self, size: int) -> bytes:
        self.sha256.update(chunk := self._file.read(size))
        self._progress()
        return chunk


def _unpack(file: _Hashed, digest: str, folder: Path) -> None:
    """Not with extractall, whose filters Debian's Python 3.11 lacks."""
    with tarfile.open(fileobj=file, mode="r|", bufsize=1 << 20) as archive:  # type: ignore[call-overload]
        for member in archive:
            name = PurePosixPath(member.name)
            if not member.isfile() or name.is_absolute() or ".." in name.parts:
                raise tarfile.TarError(f"{member.name} is no plain file within it")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as copy:
                shutil.copyfileobj(archive.extractfile(member), copy, 1 << 20)
            (folder / name).chmod(member.mode & 0o755)
    while file.read(CHUNK_BYTES):
        pass
    if file.sha256.hexdigest() != digest:
        raise tarfile.TarError("its checksum differs")
