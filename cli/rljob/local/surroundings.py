"""What a pod would give a job, made from the manifest's own ConfigMaps and Secrets: files, and variables."""

import base64
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rljob_api.errors import ManifestError
from rljob_api.manifest import Manifest
from rljob_api.spec import RLJob

_FILE_NAME = re.compile(r"(?!\.\.|\.$)[-._a-zA-Z0-9]{1,253}")
_VARIABLE_REFERENCE = re.compile(r"\$\$|\$\(([^)]+)\)")
_KINDS = {"secretRef": "Secret", "secretKeyRef": "Secret", "configMapRef": "ConfigMap", "configMapKeyRef": "ConfigMap"}


def laid_out_files(manifest: Manifest, job: RLJob) -> dict[str, bytes]:
    """A ConfigMap that is not in the manifest is taken to stand for files in the manifest's folder."""
    files: dict[str, bytes] = {}
    for name in dict.fromkeys(job.spec.files):
        for key, content in (_entries(manifest, "ConfigMap", name) or {}).items():
            if not _FILE_NAME.fullmatch(key):
                raise ManifestError(
                    f"ConfigMap {name}: `{key}` is no file name. Use letters, digits, `-`, `_` and `.`."
                )
            if key in files:
                raise ManifestError(f"spec.files: two of the ConfigMaps hold `{key}`. Rename one of them.")
            files[key] = content
    return files


@contextmanager
def working_directory(manifest: Manifest, job: RLJob, within: Path | None = None) -> Iterator[Path]:
    """The manifest's folder as it would be with the ConfigMaps' files in it. The folder itself is left alone."""
    files = laid_out_files(manifest, job)
    if not files:
        yield manifest.folder
        return
    with tempfile.TemporaryDirectory(prefix="rljob-", dir=within) as temporary:
        # The folders above are mirrored too, so that a path with `..` in it leads where it would have.
        real, mirror = Path("/"), Path(temporary)
        for part in manifest.folder.resolve().parts[1:]:
            (mirror / part).mkdir()
            _link_entries(real, mirror)
            real, mirror = real / part, mirror / part
        for name, content in files.items():
            (mirror / name).write_bytes(content)
        _link_entries(real, mirror)
        yield mirror


def environment(manifest: Manifest, job: RLJob) -> tuple[dict[str, str], list[str]]:
    """The variables that the spec sets, and a note for each source of them that only a cluster has."""
    variables: dict[str, str] = {}
    absent: list[str] = []
    for source in job.spec.env_from:
        entries = _referenced(manifest, source, absent)
        variables |= {f"{source.get('prefix') or ''}{key}": value for key, value in entries.items()}
    for index, variable in enumerate(job.spec.env):
        if origin := variable.get("valueFrom"):
            for value in _referenced(manifest, origin, absent).values():
                variables[variable["name"]] = value
        else:
            variables[variable["name"]] = _expand(variable.get("value") or "", variables)
        if not re.fullmatch(r"[^=\0]+", variable["name"]) or "\0" in variables.get(variable["name"], ""):
            raise ManifestError(f"spec.env[{index}]: no variable can have this name or value. Remove `=` and NUL.")
    notes = [f"{what} is not in the manifest, so this shell's variables stand in for it." for what in absent]
    return variables, list(dict.fromkeys(notes))


def _expand(value: str, variables: dict[str, str]) -> str:
    """As Kubernetes does: `$(NAME)` is an earlier variable, and `$$` is a dollar sign."""
    return _VARIABLE_REFERENCE.sub(lambda found: variables.get(found[1], found[0]) if found[1] else "$", value)


def _referenced(manifest: Manifest, source: Any, absent: list[str]) -> dict[str, str]:
    """All entries of a Secret or a ConfigMap, or the one that `key` names."""
    for field, kind in _KINDS.items():
        if isinstance(source, dict) and isinstance(reference := source.get(field), dict):
            name, key = str(reference.get("name")), reference.get("key")
            entries = _entries(manifest, kind, name)
            if entries is None:
                absent += [] if reference.get("optional") else [f"{kind} {name}"]
                return {}
            chosen = {each: os.fsdecode(value) for each, value in entries.items() if key in (None, each)}
            if key is not None and not chosen and not reference.get("optional"):
                raise ManifestError(f"spec.env: {kind} {name} has no key `{key}`. Use one of: {', '.join(entries)}.")
            return {each: value for each, value in chosen.items() if "\0" not in value and "=" not in each}
    return {}


def _entries(manifest: Manifest, kind: str, name: str) -> dict[str, bytes] | None:
    if (found := manifest.objects(kind).get(name)) is None:
        return None
    encoded, plain = ("data", "stringData") if kind == "Secret" else ("binaryData", "data")
    entries = {}
    for key, text in (found.get(encoded) or {}).items():
        try:
            entries[str(key)] = base64.b64decode("".join(text.split()), validate=True)
        except ValueError:
            raise ManifestError(f"{kind} {name}: {encoded}.{key} is not base64. Plain text goes in {plain}.") from None
    return entries | {str(key): text.encode() for key, text in (found.get(plain) or {}).items()}


def _link_entries(real: Path, mirror: Path) -> None:
    with suppress(PermissionError):
        for name in os.listdir(real):
            with suppress(FileExistsError):
                (mirror / name).symlink_to(real / name)
