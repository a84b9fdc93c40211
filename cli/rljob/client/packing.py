"""Decides how a job's local files travel, and changes its manifest to match.

Single small files go into a ConfigMap as they are. That has no folders, so each lands in the working directory itself.
Anything else travels as a bundle, which keeps its folders: in a ConfigMap if it fits, and else in the job's storage.
"""

import base64
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rljob.client.archive import Archive
from rljob.client.local_files import ROLES, LocalFiles, is_library
from rljob_api.bundle import BUNDLE_KEY
from rljob_api.manifest import Manifest
from rljob_api.overrides import apply_override
from rljob_api.spec import RLJob
from rljob_api.spec.data import MAX_NAME_LENGTH, METRIC_NAME_PATTERN, DataSource, DataSpec
from rljob_operator.jobs.history import Json
from rljob_worker.data.sources import Role, Source, sources_of

MAX_PACKED_BYTES = 1000 << 10  # a ConfigMap holds 1 MiB

_TEMPLATE_KEY = ".chat-template.jinja"


class Packed(NamedTuple):
    job: Json  # as it is to be applied
    config_map: Json | None = None
    archive: Archive | None = None  # for the job's storage


def pack(manifest: Manifest, job: RLJob, include: Sequence[Path] = ()) -> Packed:
    found = LocalFiles(manifest, job, include)
    document = {key: value for key, value in job.as_written().items() if key != "status"}
    if not found.paths:
        return Packed(document)
    try:
        flat = _Flattened(found, job, document)
        return _with_config_map(flat.document, flat.files)
    except _NotFlat:
        archive = Archive.of(found.folder, found.paths)
    for field, value in (*found.from_home.items(), ("bundle", archive.digest)):
        document = _with(document, field, value)
    if archive.size > MAX_PACKED_BYTES:
        return Packed(document, archive=archive)
    return _with_config_map(document, {BUNDLE_KEY: b"".join(archive.chunks())})


def _with_config_map(document: Json, files: dict[str, bytes]) -> Packed:
    sections: dict[str, dict[str, str]] = {}
    for key, content in sorted(files.items()):
        # The API server reads an apply patch as YAML, which takes only printable text.
        if re.fullmatch(rb"[\t\r\n -~]*", content):
            sections.setdefault("data", {})[key] = content.decode()
        else:
            sections.setdefault("binaryData", {})[key] = base64.b64encode(content).decode()
    # Named by its content, so a job never sees its files change, and the jobs of a sweep share one.
    name = f"rljob-files-{hashlib.sha256(json.dumps(sections).encode()).hexdigest()[:16]}"
    namespace = document["metadata"].get("namespace")
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": True, **sections}
    return Packed(_with(document, "files", [*document["spec"].get("files", ()), name]), config_map)


class _NotFlat(Exception):
    """The files are too large, or would not work side by side."""


class _Flattened:
    """Every release's workers can read these, and `kubectl` shows them."""

    def __init__(self, found: LocalFiles, job: RLJob, document: Json) -> None:
        self._found, self._data, self.document = found, job.spec.data, document
        self.files: dict[str, bytes] = {}
        if found.need_folders:
            raise _NotFlat
        # A glob that the pod expands for itself skips hidden files, and must not find what is packed for others.
        hidden = any(not files and _expands_in_working_directory(source.spec) for source, files in found.sources)
        for source, files in found.sources:
            if files:
                self._add_source(source, files, "." if hidden else "")
        for role in ROLES:
            self._keep_names(role)
        if found.template:
            self._add(_TEMPLATE_KEY, found.template)
            self._set("data.chatTemplate", _TEMPLATE_KEY)
        for path in found.code:
            self._add(_module_key(path), path)
        for field, (path, attribute) in found.modules.items():
            if path != _module_key(path):
                self._set(field, f"{_module_key(path)}:{attribute}")

    def _add_source(self, source: Source, files: list[str], mark: str) -> None:
        field = source.field.removeprefix("spec.")
        prefix, packed = mark + re.sub(r"\W+", "-", field), mark + _key(files[0])
        if len(files) == 1 and self._is_free(packed, files[0]):
            self._add(packed, files[0])
        else:
            packed = f"{prefix}*"
            for number, file in enumerate(files):
                self._add(f"{prefix}{number:04}-{_key(file)}", file)
        # The split has chosen the files, whose new names no longer say so.
        self._set(
            field, {key: value for key, value in source.spec.as_written().items() if key != "split"} | {"path": packed}
        )

    def _keep_names(self, role: Role) -> None:
        """Metrics and rewards see a source's name, which comes from its path unless it is given."""
        for index, source in enumerate(sources_of(self._data, role)):
            packed = DataSpec.model_validate({role: self.document["spec"]["data"][role]})
            if sources_of(packed, role)[index].name != source.name:
                if not re.fullmatch(METRIC_NAME_PATTERN, source.name) or len(source.name) > MAX_NAME_LENGTH:
                    raise _NotFlat
                self._set(f"data.{role}[{index}].name", source.name)

    def _is_free(self, key: str, path: str) -> bool:
        taken = self.files.get(key)
        return key not in self._found.provided and (taken is None or taken == self._found.read(path, MAX_PACKED_BYTES))

    def _add(self, key: str, path: str) -> None:
        if not self._is_free(key, path):
            raise _NotFlat
        self.files[key] = self._found.read(path, MAX_PACKED_BYTES)
        if sum(len(name) + len(content) for name, content in self.files.items()) > MAX_PACKED_BYTES:
            raise _NotFlat

    def _set(self, field: str, value: Any) -> None:
        self.document = _with(self.document, field, value)


def _with(document: Json, field: str, value: Any) -> Json:
    return apply_override(document, f"{field}={json.dumps(value)}")


def _expands_in_working_directory(source: DataSource) -> bool:
    return not source.is_url and not source.path.startswith("/") and bool(re.search(r"[*?\[]|^\./?$", source.path))


def _module_key(path: str) -> str:
    """In the working directory it would hide the library of its name, which in its own folder it does not."""
    folder, name = os.path.split(path)
    return _key(f"own_{name}" if folder and is_library(name.removesuffix(".py")) else name)


def _key(path: str) -> str:
    return re.sub(r"[^-\w.]|^\.", "_", os.path.basename(path), flags=re.ASCII)[-200:]
