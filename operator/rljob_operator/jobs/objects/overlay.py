"""Lays one pod template over another."""

from typing import Any

# A volume may be mounted twice, so mounts are told apart by their path.
_KEYS = {"volumeMounts": "mountPath"}
# An entry of these has one source, which two merged entries would not.
_REPLACED_WHOLE = ("env", "volumes", "volumeMounts")


def overlay(base: Any, top: Any, field: str = "") -> Any:
    """Mappings are merged, and null removes a key. Lists are merged by name; entries without one are added.

    A list of plain values, such as `args`, is replaced.
    """
    if isinstance(top, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in top.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = overlay(merged.get(key), value, key) if isinstance(value, dict | list) else value
        return merged
    if isinstance(top, list) and isinstance(base, list) and all(isinstance(each, dict) for each in (*base, *top)):
        return _merge_entries(base, top, field)
    return top


def _merge_entries(base: list[dict[str, Any]], top: list[dict[str, Any]], field: str) -> list[dict[str, Any]]:
    key, merged = _KEYS.get(field, "name"), list(base)
    for entry in top:
        index = next((i for i, each in enumerate(merged) if key in entry and each.get(key) == entry[key]), None)
        if index is None:
            merged.append(entry)
        else:
            merged[index] = entry if field in _REPLACED_WHOLE else overlay(merged[index], entry)
    return merged
