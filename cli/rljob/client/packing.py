"""Packs the small local files that a manifest names into a ConfigMap.

A ConfigMap has no folders, so each file lands in the working directory itself and the manifest is changed to match.
"""

import ast
import base64
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rljob_api.errors import ManifestError
from rljob_api.manifest import Manifest
from rljob_api.overrides import apply_override
from rljob_api.spec import RLJob
from rljob_api.spec.data import DataSource
from rljob_api.spec.models import ModelSource
from rljob_operator.dashboard.history import Json

MAX_PACKED_BYTES = 1000 << 10  # a ConfigMap holds 1 MiB

# The fields that hold `module:attribute`.
_CODE_FIELD = re.compile(r"algorithm\.name|rewards\[\d+\]\.function|hooks\.\w+|evaluation\.postProcess|replay\.select")
_ELSEWHERE = "Put it on the hub, in object storage or on the job's claim, and give that path."


def pack(manifest: Manifest, job: RLJob) -> tuple[Json, Json | None]:
    """The job as it is to be applied, and the ConfigMap of its files if it has any."""
    packer = _Packer(manifest, job)
    for field, value in _fields(job.spec, ""):
        if isinstance(value, DataSource):
            packer.add_data(field, value)
        elif isinstance(value, ModelSource):
            packer.refuse_local_model(field, value)
        elif isinstance(value, str) and ":" in value and _CODE_FIELD.fullmatch(field):
            packer.add_code(field, value)
    return packer.finish()


def _fields(value: Any, field: str) -> Iterator[tuple[str, Any]]:
    yield field, value
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _fields(item, f"{field}[{index}]")
    elif isinstance(value, BaseModel):
        for name, info in type(value).model_fields.items():
            yield from _fields(getattr(value, name), f"{field}.{info.alias or name}".lstrip("."))


class _Packer:
    def __init__(self, manifest: Manifest, job: RLJob) -> None:
        self._folder, self._job = manifest.folder, job
        self._document = {key: value for key, value in job.as_written().items() if key != "status"}
        self._files: dict[str, bytes] = {}
        config_maps = manifest.objects("ConfigMap")
        self._provided = {
            key
            for name in job.spec.files
            for section in ("data", "binaryData")
            for key in config_maps.get(name, {}).get(section) or {}
        }
        # A ConfigMap in the cluster, or a volume of the template's, may hold what is not here.
        self._all_is_here = set(job.spec.files) <= set(config_maps) and not job.spec.trainer.template

    def add_data(self, field: str, source: DataSource) -> None:
        if source.is_url or source.path.startswith("/") or any(Path(key).match(source.path) for key in self._provided):
            return
        pattern = os.path.expanduser(source.path)
        names = (
            [pattern]
            if os.path.exists(self._folder / pattern)
            else glob.glob(pattern, root_dir=self._folder, recursive=True)
        )
        files = [self._folder / name for name in sorted(names)]
        if any(file.is_dir() for file in files):
            raise ManifestError(f"spec.{field}.path: a folder is not packed. Name its files, as in data/*.jsonl.")
        if not files:
            if source.is_local and self._all_is_here:
                raise ManifestError(f"spec.{field}.path: `{source.path}` does not exist in {self._folder}. Correct it.")
            return
        prefix = re.sub(r"\W+", "-", field)
        if len(files) == 1 and self._is_free(_key(files[0].name), files[0]):
            self._add(field, packed := _key(files[0].name), files[0])
        else:
            packed = f"{prefix}*"
            for number, file in enumerate(files):
                self._add(field, f"{prefix}{number:04}-{_key(file.name)}", file)
        self._set(f"{field}.path", packed)
        if source.name is None and DataSource(path=packed).default_name != source.default_name:
            self._set(f"{field}.name", source.default_name)

    def add_code(self, field: str, reference: str) -> None:
        module, _, attribute = reference.rpartition(":")
        relative = module if module.endswith(".py") else f"{module.replace('.', '/')}.py"
        file = self._folder / relative
        if relative in self._provided or relative.startswith("/"):
            return
        if not os.path.isfile(file):
            if os.path.isfile(file.with_suffix("") / "__init__.py"):
                raise self._package_error(field, module)
            if module.endswith(".py") and self._all_is_here:
                raise ManifestError(f"spec.{field}: `{module}` does not exist in {self._folder}. Correct it.")
            return  # an installed module
        self._add_module(field, file)
        if relative != _key(file.name):
            self._set(field, f"{_key(file.name)}:{attribute}")

    def refuse_local_model(self, field: str, model: ModelSource) -> None:
        relative = model.path and not model.path.startswith("/")
        if relative and os.path.isfile(self._folder / os.path.expanduser(f"{model.path}/config.json")):
            raise ManifestError(f"spec.{field}.path: `{model.path}` is a folder on this machine. {_ELSEWHERE}")

    def finish(self) -> tuple[Json, Json | None]:
        if not self._files:
            return self._document, None
        sections: dict[str, dict[str, str]] = {}
        for key, content in sorted(self._files.items()):
            # The API server reads an apply patch as YAML, which takes only printable text.
            if content.isascii() and content.translate(None, b"\t\r\n").decode().isprintable():
                sections.setdefault("data", {})[key] = content.decode()
            else:
                sections.setdefault("binaryData", {})[key] = base64.b64encode(content).decode()
        # Named by its content, so a job never sees its files change, and the jobs of a sweep share one.
        name = f"rljob-files-{hashlib.sha256(json.dumps(sections).encode()).hexdigest()[:16]}"
        self._set("files", [*self._job.spec.files, name])
        namespace = self._job.metadata.namespace
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        return self._document, {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": metadata,
            "immutable": True,
            **sections,
        }

    def _add_module(self, field: str, file: Path) -> None:
        """With the modules beside it that it imports."""
        key = _key(file.name)
        if not self._is_free(key, file):
            raise ManifestError(f"spec.{field}: two different files would be packed as {key}. Rename one of them.")
        if key in self._files:
            return
        self._add(field, key, file)
        for name in _imported_names(field, file, self._files[key]):
            for folder in (self._folder, file.parent):
                if name.startswith(".") or (folder / name / "__init__.py").is_file():
                    raise self._package_error(field, name.lstrip(".") or file.parent.name)
                if (folder / f"{name}.py").is_file() and f"{name}.py" not in self._provided:
                    self._add_module(field, folder / f"{name}.py")

    def _is_free(self, key: str, file: Path) -> bool:
        taken = self._files.get(key)
        return key not in self._provided and (taken is None or taken == _read(file))

    def _add(self, field: str, key: str, file: Path) -> None:
        self._files[key] = _read(file)
        if sum(len(name) + len(content) for name, content in self._files.items()) > MAX_PACKED_BYTES:
            limit = f"{MAX_PACKED_BYTES >> 10} KiB"
            raise ManifestError(
                f"spec.{field}: with {file.name} the local files pass {limit}, the most that is packed. {_ELSEWHERE}"
            )

    def _set(self, field: str, value: Any) -> None:
        self._document = apply_override(self._document, f"{field}={json.dumps(value)}")

    @staticmethod
    def _package_error(field: str, name: str) -> ManifestError:
        fix = "Use single files, or install it with spec.packages or in spec.image."
        return ManifestError(f"spec.{field}: it needs the local package `{name}`, and folders are not packed. {fix}")


def _key(name: str) -> str:
    return re.sub(r"[^-\w.]|^\.", "_", name, flags=re.ASCII)[-200:]


def _read(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(MAX_PACKED_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"{file} cannot be read: {error.strerror}.") from None


def _imported_names(field: str, file: Path, content: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(content)
    except SyntaxError as error:
        raise ManifestError(f"spec.{field}: {file}, line {error.lineno}: {error.msg}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." if node.level else (node.module or "").partition(".")[0]
