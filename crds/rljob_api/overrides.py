"""`--set path=value`, and `--set job:path=value` for one job of several."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from rljob_api.errors import ManifestError, suggest
from rljob_api.kubeyaml import load_documents

_PATH = re.compile(r"[^.\[\]=]+(\.[^.\[\]=]+|\[[0-9]{1,9}\])*")
_JOB = re.compile(r"([a-z][-a-z0-9]*):(?=[^=]+=)")


def split_job(override: str, names: Collection[str]) -> tuple[str | None, str]:
    """The one of a file's jobs that it is for, if it names one, and the `path=value`."""
    if not (named := _JOB.match(override)):
        return None, override
    if named[1] not in names:
        raise ManifestError(f"--set {override}: there is no RLJob named `{named[1]}`. {suggest(named[1], names)}")
    return named[1], override[named.end() :]


def apply_overrides(
    documents: list[dict[str, Any]], overrides: Iterable[str], only: str | None = None
) -> list[dict[str, Any]]:
    """Jobs go by the names that they were written with, whatever an override makes of those."""
    names = list(map(written_name, documents))
    for job, override in (split_job(each, names) for each in overrides):
        pairs = zip(names, documents, strict=True)
        target = job or only
        documents = [apply_override(each, override) if target in (None, name) else each for name, each in pairs]
    return documents


def written_name(document: dict[str, Any]) -> str:
    metadata = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
    return str(metadata.get("name") or metadata.get("generateName") or "").rstrip("-")


def read_value(text: str) -> Any:
    try:
        return next(iter(load_documents(text)), None)
    except ManifestError:
        return text  # not YAML, such as the allocation `*:d2`


def apply_override(document: dict[str, Any], override: str) -> dict[str, Any]:
    """A copy of the manifest with one value set. The path starts at `spec` unless it says `metadata`."""
    path, equals, text = override.partition("=")
    if not equals or not _PATH.fullmatch(path):
        raise ManifestError(f"--set {override}: write path=value, such as algorithm.klCoefficient=0.02.")
    keys = re.findall(r"[^.\[\]]+", path)
    if keys[0] not in ("spec", "metadata"):
        keys.insert(0, "spec")
    updated: dict[str, Any] = _with_value(document, keys, read_value(text), path)
    return updated


def _with_value(container: Any, keys: list[str], value: Any, path: str) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if container is None:
        container = [] if key.isdecimal() else {}
    if isinstance(container, dict):
        return {**container, key: _with_value(container.get(key), rest, value, path)}
    if not isinstance(container, list):
        raise ManifestError(f"--set {path}: `{key}` is inside a single value, which has no fields.")
    if not key.isdecimal() or int(key) > len(container):
        raise ManifestError(f"--set {path}: `{key}` is inside a list. Give an index from 0 to {len(container)} there.")
    index = int(key)
    old = container[index] if index < len(container) else None
    return [*container[:index], _with_value(old, rest, value, path), *container[index + 1 :]]
