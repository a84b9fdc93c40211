"""Packs the small local files that a manifest names into a ConfigMap.

A ConfigMap has no folders, so each file lands in the working directory itself and the manifest is changed to match.
"""

import ast
import base64
import hashlib
import json
import os
import re
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rljob.image_checks import has_blind_actor
from rljob.local.surroundings import working_directory
from rljob_api.errors import ManifestError, UserError
from rljob_api.manifest import Manifest
from rljob_api.overrides import apply_override
from rljob_api.spec import RLJob
from rljob_api.spec.data import MAX_NAME_LENGTH, METRIC_NAME_PATTERN, DataSource, DataSpec
from rljob_api.spec.models import ModelSource
from rljob_operator.jobs.history import Json
from rljob_worker.data.column_names import KNOWN_COLUMNS
from rljob_worker.data.files import read_file
from rljob_worker.data.image_cells import image_sources
from rljob_worker.data.sources import Role, Source, sources_of

MAX_PACKED_BYTES = 1000 << 10  # a ConfigMap holds 1 MiB

# The fields that hold `module:attribute`.
_CODE_FIELD = re.compile(
    r"algorithm\.name|rewards\[\d+\]\.function|hooks\.\w+|evaluation\.postProcess|replay\.select"
    r"|agent\.(program|tools\[\d+\]\.function|environments\[\d+\]\.factory)"
)
_ROLES: tuple[Role, ...] = ("train", "eval")
_TEMPLATE_KEY = ".chat-template.jinja"
_ELSEWHERE = "Put it on the hub, in object storage or on the job's claim, and give that path."


def pack(manifest: Manifest, job: RLJob) -> tuple[Json, Json | None]:
    """The job as it is to be applied, and the ConfigMap of its files if it has any."""
    packer = _Packer(manifest, job)
    with working_directory(manifest, job) as base:
        packer.add_data(base)
    packer.add_chat_template()
    for field, value in _fields(job.spec, ""):
        if isinstance(value, ModelSource):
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
        self._shows_images = not (job.spec.data.ignore_images or has_blind_actor(manifest, job))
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

    def add_data(self, base: Path) -> None:
        """`base` is the working directory that `rljob run` would have, and the worker's own code picks the files."""
        sources = [source for role in _ROLES for source in sources_of(self._job.spec.data, role)]
        chosen = [(source, self._files_to_pack(source, base)) for source in sources]
        # A glob that the pod expands for itself skips hidden files, and must not find what is packed for others.
        hidden = any(not files and _expands_in_working_directory(source.spec) for source, files in chosen)
        for source, files in chosen:
            if files:
                self._add_source(source, files, "." if hidden else "")
                self._refuse_image_files(source, files)
        for role in _ROLES:
            self._keep_names(role)

    def _files_to_pack(self, source: Source, base: Path) -> list[Path]:
        spec = source.spec
        if spec.is_url or spec.path.startswith("/"):
            return []
        try:
            names = source.local_files(base)
        except FileNotFoundError:
            names = []
        if names and all(os.path.normpath(name) in self._provided for name in names):
            return []
        if os.path.isdir(base / os.path.expanduser(spec.path)):
            raise ManifestError(f"{source.field}.path: a folder is not packed. Name its files, as in data/*.jsonl.")
        if not names and spec.is_local and self._all_is_here:
            raise ManifestError(f"{source.field}.path: `{spec.path}` does not exist in {self._folder}. Correct it.")
        return [base / name for name in names]

    def _add_source(self, source: Source, files: list[Path], mark: str) -> None:
        field = source.field.removeprefix("spec.")
        prefix, packed = mark + re.sub(r"\W+", "-", field), mark + _key(files[0].name)
        if len(files) == 1 and self._is_free(packed, files[0]):
            self._add(field, packed, files[0])
        else:
            packed = f"{prefix}*"
            for number, file in enumerate(files):
                self._add(field, f"{prefix}{number:04}-{_key(file.name)}", file)
        # The split has chosen the files, whose new names no longer say so.
        self._set(
            field, {key: value for key, value in source.spec.as_written().items() if key != "split"} | {"path": packed}
        )

    def _refuse_image_files(self, source: Source, files: list[Path]) -> None:
        for where, path in _relative_images(source, files) if self._shows_images else ():
            if os.path.normpath(path) not in self._provided and self._all_is_here:
                raise ManifestError(
                    f"{source.field}.path: {where} names the image `{path[:200]}`, and images are not packed. Write "
                    "them into the rows as data: URLs, or put the data with its images in object storage or on the "
                    "job's claim. If the model need not see them, set data.ignoreImages."
                )

    def _keep_names(self, role: Role) -> None:
        """Metrics and rewards see a source's name, which comes from its path unless it is given."""
        for index, source in enumerate(sources_of(self._job.spec.data, role)):
            if sources_of(DataSpec.model_validate({role: self._sources(role)}), role)[index].name != source.name:
                if not re.fullmatch(METRIC_NAME_PATTERN, source.name) or len(source.name) > MAX_NAME_LENGTH:
                    raise ManifestError(f"{source.field}: packing would change its name. Give it a `name`.")
                self._set(f"data.{role}[{index}].name", source.name)

    def _sources(self, role: Role) -> list[Json]:
        return list(self._document["spec"]["data"][role])

    def add_chat_template(self) -> None:
        name = self._job.spec.data.chat_template_file
        if name and not name.startswith("/") and name not in self._provided:
            file = self._folder / os.path.expanduser(name)
            if self._all_is_here or os.path.isfile(file):
                self._add("data.chatTemplate", _TEMPLATE_KEY, file)
                self._set("data.chatTemplate", _TEMPLATE_KEY)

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
        # In the working directory it would hide the module of that name, which in its own folder it does not.
        key = _key(f"own_{file.name}" if file.parent != self._folder and _is_library(file.stem) else file.name)
        self._add_module(field, key, file)
        if relative != key:
            self._set(field, f"{key}:{attribute}")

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
            if re.fullmatch(rb"[\t\r\n -~]*", content):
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

    def _add_module(self, field: str, key: str, file: Path) -> None:
        """With the modules beside it that it imports."""
        if not self._is_free(key, file):
            raise ManifestError(f"spec.{field}: two different files would be packed as {key}. Rename one of them.")
        if key in self._files:
            return
        self._add(field, key, file)
        for name in _imported_names(field, file, self._files[key]):
            if name.startswith("."):
                raise self._package_error(field, file.parent.name)
            # As Python looks for it: the working directory, the libraries, and only then the file's own folder.
            folders = [self._folder] if _is_library(name) else [self._folder, file.parent]
            for folder in folders if f"{name}.py" not in self._provided else ():
                if (folder / name / "__init__.py").is_file():
                    raise self._package_error(field, name)
                if (folder / f"{name}.py").is_file():
                    self._add_module(field, f"{name}.py", folder / f"{name}.py")
                    break
                if not _is_library(name) and any((folder / name).glob("*.py")):
                    raise self._package_error(field, name)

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


def _relative_images(source: Source, files: list[Path]) -> Iterator[tuple[str, str]]:
    """Whatever else is wrong with the files is for the job to report."""
    headers = {*KNOWN_COLUMNS, *(column.strip().lower() for column in source.spec.columns.values())}
    with suppress(UserError, ImportError, KeyError):
        for where, record in (found for file in files for found in read_file(file, file.name, headers)):
            for image in image_sources(record, source.spec.columns):
                if isinstance(image, str) and not re.match(r"/|\w+:", image):
                    yield where, image


def _expands_in_working_directory(source: DataSource) -> bool:
    return not source.is_url and not source.path.startswith("/") and bool(re.search(r"[*?\[]|^\./?$", source.path))


def _is_library(name: str) -> bool:
    if name in sys.stdlib_module_names:
        return True
    return any(PathFinder.find_spec(name, [folder]) for folder in site.getsitepackages())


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
