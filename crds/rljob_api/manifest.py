"""Reads a manifest file: its RLJobs, and the ConfigMaps and other objects beside them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rljob_api.errors import ManifestError, suggest
from rljob_api.kubeyaml import load_documents
from rljob_api.overrides import apply_overrides
from rljob_api.spec.job import API_VERSION, GROUP, KIND, RLJob
from rljob_api.validation import parse_job

MAX_MANIFEST_BYTES = 4 << 20


@dataclass(frozen=True)
class Manifest:
    jobs: tuple[RLJob, ...]
    others: tuple[dict[str, Any], ...]  # the file's other Kubernetes objects, as written
    folder: Path  # what relative paths are relative to

    def objects(self, kind: str) -> dict[str, dict[str, Any]]:
        """The other objects of one kind, by name."""
        return {other["metadata"]["name"]: other for other in self.others if other["kind"] == kind}

    def chosen(self, name: str | None) -> tuple[RLJob, ...]:
        """The job that `--job` names, or else all."""
        names = [job.name for job in self.jobs]
        if name is not None and name not in names:
            raise ManifestError(f"--job: the file holds no RLJob named `{name}`. {suggest(name, names)}")
        return tuple(job for job in self.jobs if name in (None, job.name))

    def only_job(self) -> RLJob:
        if len(self.jobs) > 1:
            names = ", ".join(job.name for job in self.jobs)
            raise ManifestError(f"the file holds several RLJobs ({names}), but this command takes one. Split the file.")
        return self.jobs[0]


def load_manifest(path: Path, overrides: Sequence[str] = (), only: str | None = None) -> Manifest:
    """`overrides` are `path=value` settings, applied before the check: to `job:`, else to `only`, else to all."""
    try:
        documents = _objects(load_documents(_read_text(path)))
        found = [document for document in documents if _is_meant_as_job(document)]
        if not found:
            raise ManifestError(f"holds no RLJob. Start one with `apiVersion: {API_VERSION}` and `kind: {KIND}`.")
        changed = apply_overrides(found, overrides, only)
        jobs = tuple(_parse(document, several=len(found) > 1) for document in changed)
        others = tuple(_check_other(document) for document in documents if not _is_meant_as_job(document))
    except ManifestError as error:
        raise ManifestError("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None
    return Manifest(jobs, others, path.absolute().parent)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"cannot be read: {error.strerror}. Give the path of a manifest file.") from None
    if len(content) > MAX_MANIFEST_BYTES:
        raise ManifestError(f"is larger than {MAX_MANIFEST_BYTES >> 20} MiB. Keep data in files of its own.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ManifestError(f"line {line}: is not UTF-8 text. Save the file as UTF-8.") from None


def _objects(documents: list[Any]) -> list[dict[str, Any]]:
    objects = []
    for number, document in enumerate(documents, 1):
        if not isinstance(document, dict):
            raise ManifestError(f"document {number} is not a Kubernetes object with apiVersion, kind and metadata.")
        if document.get("kind") == "List" and isinstance(document.get("items"), list):
            objects += _objects(document["items"])
        else:
            objects.append(document)
    return objects


def _is_meant_as_job(document: dict[str, Any]) -> bool:
    return str(document.get("kind")).lower() == KIND.lower() or str(document.get("apiVersion")).startswith(GROUP)


def _parse(document: dict[str, Any], several: bool) -> RLJob:
    for field, value in (("apiVersion", API_VERSION), ("kind", KIND)):
        if not document.get(field):
            raise ManifestError(f"{field}: is required. Add `{field}: {value}`.")
    try:
        return parse_job(document)
    except ManifestError as error:
        if not several:
            raise
        raise ManifestError("\n".join(f"{_name(document)}: {line}" for line in str(error).splitlines())) from None


def _check_other(document: dict[str, Any]) -> dict[str, Any]:
    kind, name = document.get("kind"), _name(document)
    if not isinstance(kind, str) or not isinstance(name, str):
        raise ManifestError("every object in the file needs a kind and a metadata.name.")
    for section in ("data", "binaryData", "stringData") if kind in ("ConfigMap", "Secret") else ():
        entries = document.get(section) or {}
        if not isinstance(entries, dict) or not all(isinstance(value, str) for value in entries.values()):
            raise ManifestError(f"{kind} {name}: {section} must map names to text. Put each value in quotes.")
    return document


def _name(document: dict[str, Any]) -> Any:
    metadata = document.get("metadata")
    return metadata.get("name") if isinstance(metadata, dict) else None
