"""`--set path=value`."""

import re
from typing import Any

from rljob_api.errors import ManifestError
from rljob_api.kubeyaml import load_documents

_PATH = re.compile(r"[^.\[\]=]+(\.[^.\[\]=]+|\[[0-9]{1,9}\])*")


def apply_override(document: dict[str, Any], override: str) -> dict[str, Any]:
    """A copy of the manifest with one value set. The path starts at `spec` unless it says `metadata`."""
    path, equals, text = override.partition("=")
    if not equals or not _PATH.fullmatch(path):
        raise ManifestError(f"--set {override}: write path=value, such as algorithm.klCoefficient=0.02.")
    keys = re.findall(r"[^.\[\]]+", path)
    if keys[0] not in ("spec", "metadata"):
        keys.insert(0, "spec")
    try:
        value = next(iter(load_documents(text)), None)
    except ManifestError:
        value = text  # not YAML, such as the allocation `*:d2`
    updated: dict[str, Any] = _with_value(document, keys, value, path)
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
