"""Finds the files on this machine that a job needs, without running any of its code."""

import ast
import os
import re
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rljob.image_checks import has_blind_actor
from rljob.local.surroundings import laid_out_files, working_directory
from rljob.preflight import is_model_folder
from rljob_api.errors import ManifestError, UserError
from rljob_api.manifest import Manifest
from rljob_api.spec import RLJob
from rljob_api.spec.agent import EnvironmentSpec, ToolSpec
from rljob_api.spec.models import ModelSource
from rljob_worker.data.column_names import KNOWN_COLUMNS
from rljob_worker.data.files import read_file
from rljob_worker.data.image_cells import image_sources
from rljob_worker.data.sources import Role, Source, sources_of

ROLES: tuple[Role, ...] = ("train", "eval")
# The fields that hold `module:attribute`.
_CODE_FIELD = re.compile(
    r"algorithm\.name|rewards\[\d+\]\.function|hooks\.\w+|evaluation\.postProcess|replay\.select"
    r"|agent\.(program|tools\[\d+\]\.function|environments\[\d+\]\.factory)"
)
_MODEL_MARKS = ("config.json", "adapter_config.json")
_MODEL_FOLDER = "additional_chat_templates"  # the only one that transformers reads; others hold checkpoints and such
_NOT_CARRIED_MARKS = ("pyvenv.cfg", "run-settings.json")  # of a virtual environment, and of a run's output


class LocalFiles:
    """Paths are relative to the manifest's folder, and may lead out of it. An absolute one means a path in the pod."""

    def __init__(self, manifest: Manifest, job: RLJob, include: Sequence[Path] = ()) -> None:
        self.folder, self._spec = manifest.folder.resolve(), job.spec
        self.paths: set[str] = set()
        self.need_folders = False  # they work only if they stay where they are in relation to each other
        self.from_home: dict[str, str] = {}  # for each field that starts with ~, the relative path in its place
        self.sources: list[tuple[Source, list[str]]] = []  # the files that each one reads, in order
        self.modules: dict[str, tuple[str, str]] = {}  # for each field, its file and its attribute
        self.code: set[str] = set()  # those files, and what they import
        self.template: str | None = None
        self._laid_out = laid_out_files(manifest, job)
        self.provided = set(self._laid_out)
        # A ConfigMap in the cluster, or a volume of the template's, may hold what is not here.
        self._all_is_here = set(job.spec.files) <= set(manifest.objects("ConfigMap")) and not job.spec.trainer.template
        self._shows_images = not (job.spec.data.ignore_images or has_blind_actor(manifest, job))
        with working_directory(manifest, job) as base:
            for role in ROLES:
                self.sources += [(source, self._add_data(source, base)) for source in sources_of(job.spec.data, role)]
        self._add_chat_template()
        for field, value in _fields(job.spec, ""):
            self._add_field(field, value)
        for path in include:
            if not path.exists():
                raise UserError(f"--include: {path} does not exist. Correct it.")
            self._add_whole(os.path.relpath(path.parent.resolve() / path.name, self.folder))
        self._check_resume_from()

    def read(self, path: str, most: int) -> bytes:
        if path in self._laid_out:
            return self._laid_out[path]
        try:
            with (self.folder / path).open("rb") as file:
                return file.read(most)
        except OSError as error:
            raise ManifestError(f"{self.folder / path} cannot be read: {error.strerror}.") from None

    def _add_field(self, field: str, value: Any) -> None:
        if isinstance(value, ModelSource) and value.path and not value.path.startswith("/"):
            self._add_model(f"{field}.path", value.path)
        elif isinstance(value, ToolSpec):
            self._add_command(field, value.command)
        elif isinstance(value, EnvironmentSpec) and value.id:
            # As verifiers reads `owner/name@version`.
            module = value.id.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()
            self.need_folders |= self._add_import(field, module, [""])
        elif isinstance(value, str) and field.startswith("packages["):
            path = re.sub(r"\[.*\]$", "", value)  # its extras
            is_path = path.startswith(".") or "/" in path or path.endswith((".whl", ".tar.gz", ".zip"))
            if is_path and not os.path.isabs(path) and os.path.exists(self.folder / path):
                self._add_whole(path)
        elif isinstance(value, str) and ":" in value and _CODE_FIELD.fullmatch(field):
            self._add_code(field, value)

    def _add_data(self, source: Source, base: Path) -> list[str]:
        """`base` is the working directory that `rljob run` would have, and the worker's own code picks the files."""
        spec, field = source.spec, f"{source.field.removeprefix('spec.')}.path"
        if spec.is_url or spec.path.startswith("/"):
            return []
        try:
            files = [self._relative(name) for name in source.local_files(base)]
        except FileNotFoundError:
            files = []
        if files and set(files) <= self.provided:
            return []
        path = self._relative(spec.path, field)
        if os.path.isdir(self.folder / path):
            self.need_folders = True
            # Of a folder that holds the manifest too, only the data is meant, unless `datasets` loads it.
            if not files or spec.subset or not self.folder.is_relative_to((self.folder / path).resolve()):
                self._add_whole(path)
        elif not files and spec.is_local and self._all_is_here:
            raise self._missing(field, spec.path)
        self.paths.update(set(files) - self.provided)
        for file in files if self._shows_images else ():
            self._add_images(source, file, base)
        return files

    def _add_images(self, source: Source, file: str, base: Path) -> None:
        for where, image in _relative_images(source, base / file):
            places = [os.path.normpath(os.path.join(start, image)) for start in (os.path.dirname(file), "")]
            if found := next((place for place in places if os.path.isfile(base / place)), None):
                self._add_whole(found)
            elif self._all_is_here:
                fix = "Correct the row, or if the model need not see it, set data.ignoreImages."
                raise ManifestError(f"{source.field}.path: {where} names `{image[:200]}`, which is no file. {fix}")

    def _add_chat_template(self) -> None:
        name = self._spec.data.chat_template_file
        if name and not name.startswith("/") and name not in self.provided:
            if os.path.isfile(self.folder / (path := self._relative(name, "data.chatTemplate"))):
                self.template = path
                self.paths.add(path)
            elif self._all_is_here:
                raise self._missing("data.chatTemplate", name)

    def _add_model(self, field: str, written: str) -> None:
        folder = self.folder / os.path.expanduser(written)
        if any(os.path.isfile(folder / mark) for mark in _MODEL_MARKS):
            path = self._relative(written, field)
            for entry in os.scandir(folder):
                if not entry.name.startswith(".") and (entry.is_file() or entry.name == _MODEL_FOLDER):
                    self._add_whole(os.path.join(path, entry.name))
        elif not self._all_is_here or (os.path.normpath(written) == "." and "config.json" in self.provided):
            return
        elif os.path.isdir(folder):
            fix = "Name the folder that `save_pretrained` wrote, or a job's model/."
            raise ManifestError(f"spec.{field}: {folder} has no config.json. {fix}")
        elif is_model_folder(written):
            raise self._missing(field, written)

    def _check_resume_from(self) -> None:
        """An output folder may hold many large checkpoints, so it travels only on request."""
        path = self._spec.resume_from.path if self._spec.resume_from else "/"
        if path.startswith("/") or "://" in path or not self._all_is_here:
            return
        if not any(file.startswith(f"{os.path.normpath(path)}/") for file in self.paths):
            raise ManifestError(
                f"spec.resumeFrom.path: the pods will not have `{path}`. Give a cluster job's status.outputUri, "
                "or carry an output folder of this machine, with all of its checkpoints, by naming it in --include too."
            )

    def _add_command(self, field: str, words: list[str]) -> None:
        """An MCP server's script or module, and the files that it is given."""
        for index, word in enumerate(words):
            path = word.partition("=")[2] if word.startswith("-") else word
            if index and words[index - 1] == "-m":
                self.need_folders |= self._add_import(field, word, [""])
            elif (index or "/" in word) and path and not os.path.isabs(path) and os.path.exists(self.folder / path):
                if (path := os.path.normpath(path)).endswith(".py"):
                    self._add_module(field, path, [os.path.dirname(path), ""])
                self._add_whole(path)

    def _add_code(self, field: str, reference: str) -> None:
        module, _, attribute = reference.rpartition(":")
        is_path = module.endswith(".py")
        path = os.path.normpath(module if is_path else f"{module.replace('.', '/')}.py")
        if path in self.provided or os.path.isabs(path):
            return
        if not is_path and os.path.isfile(self.folder / module.partition(".")[0] / "__init__.py"):
            self._add_import(field, module, [""])
        elif os.path.isfile(self.folder / path):
            self.modules[field] = path, attribute
            self._add_module(field, path, ["", os.path.dirname(path)])
        elif is_path and self._all_is_here:
            raise self._missing(field, module)
        elif not is_path:
            self._add_import(field, module, [""])  # else an installed module

    def _add_module(self, field: str, path: str, roots: list[str]) -> None:
        """With what it imports. `roots` are where Python looks: the first before the libraries, the rest after them."""
        if path in self.code or path in self.provided:
            return
        self.code.add(path)
        self.paths.add(path)
        for level, name in _imports(field, self.folder / path):
            if level:
                self._add_package(field, os.path.join(os.path.dirname(path), *[".."] * (level - 1)), roots)
            else:
                self._add_import(field, name, roots)

    def _add_import(self, field: str, module: str, roots: list[str]) -> bool:
        """Whether it is here."""
        name = module.partition(".")[0]
        if not name.isidentifier() or f"{name}.py" in self.provided:
            return False
        for root in roots[:1] if is_library(name) else roots:
            stem = os.path.normpath(os.path.join(root, name))
            is_package = (self.folder / stem / "__init__.py").is_file()
            if not is_package and (self.folder / f"{stem}.py").is_file():
                self._add_module(field, f"{stem}.py", roots)
                return True
            if is_package or (not is_library(name) and any((self.folder / stem).rglob("*.py"))):
                self._add_package(field, stem, roots)
                return True
        return False

    def _add_package(self, field: str, path: str, roots: list[str]) -> None:
        """Whole, since it may open its own files and import its modules by name."""
        if (path := os.path.normpath(path)) not in self.code:
            self.code.add(path)
            for file in self._add_whole(path):
                if file.endswith(".py"):
                    with suppress(ManifestError):  # a broken module matters only if something imports it
                        self._add_module(field, file, roots)

    def _add_whole(self, path: str) -> list[str]:
        files = [file for file in self._walk(os.path.normpath(path), ()) if file not in self.provided]
        self.paths.update(files)
        self.need_folders |= bool(files)
        return files

    def _walk(self, path: str, above: tuple[Path, ...]) -> Iterator[str]:
        """Links are followed, as in a snapshot of the hub's cache. What is hidden, such as .git and .env, stays."""
        real = Path(os.path.realpath(self.folder / path))
        if real.is_file():
            yield path
        elif real.is_dir() and real not in above:
            try:
                names = os.listdir(real)
            except OSError as error:
                raise ManifestError(f"{self.folder / path} cannot be read: {error.strerror}.") from None
            for name in names if not above or set(names).isdisjoint(_NOT_CARRIED_MARKS) else ():
                of_a_checkpoint = name == ".metadata" and "checkpoint.json" in names  # torch's index of its tensors
                if of_a_checkpoint or not (name.startswith(".") or name == "__pycache__"):
                    yield from self._walk(os.path.normpath(os.path.join(path, name)), (*above, real))

    def _relative(self, written: str, field: str | None = None) -> str:
        if not os.path.isabs(path := os.path.expanduser(written)):
            return os.path.normpath(path)
        path = os.path.relpath(path, self.folder)
        if field:
            self.from_home[field] = os.path.join(".", path)
        return path

    def _missing(self, field: str, path: str) -> ManifestError:
        return ManifestError(f"spec.{field}: `{path}` does not exist in {self.folder}. Correct it.")


def is_library(name: str) -> bool:
    if name in sys.stdlib_module_names:
        return True
    return any(PathFinder.find_spec(name, [folder]) for folder in site.getsitepackages())


def _fields(value: Any, field: str) -> Iterator[tuple[str, Any]]:
    yield field, value
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _fields(item, f"{field}[{index}]")
    elif isinstance(value, BaseModel):
        for name, info in type(value).model_fields.items():
            yield from _fields(getattr(value, name), f"{field}.{info.alias or name}".lstrip("."))


def _relative_images(source: Source, file: Path) -> Iterator[tuple[str, str]]:
    """Whatever else is wrong with the file is for the job to report."""
    headers = {*KNOWN_COLUMNS, *(column.strip().lower() for column in source.spec.columns.values())}
    with suppress(UserError, ImportError, KeyError):
        for where, record in read_file(file, file.name, headers):
            for image in image_sources(record, source.spec.columns):
                if isinstance(image, str) and not re.match(r"/|\w+:", image):
                    yield where, image.strip()


def _imports(field: str, file: Path) -> Iterator[tuple[int, str]]:
    """Each with its number of leading dots."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise ManifestError(f"spec.{field}: {file}, line {error.lineno}: {error.msg}.") from None
    except OSError as error:
        raise ManifestError(f"{file} cannot be read: {error.strerror}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.level, node.module or ""
