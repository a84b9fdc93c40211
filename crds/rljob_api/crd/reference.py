"""The field reference, as Markdown."""

from collections.abc import Iterator

from rljob_api.crd.schema import Schema, default_of, flat_schema, spec_schema
from rljob_api.status import JobStatus

_INTRODUCTION = """# Field reference

Every field of an RLJob. `kubectl explain rljob.spec` gives the same from a cluster. After a job is created, only the
fields marked *changeable* can be changed: see [steering a run](steering.md).
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"string": "text", "object": "mapping", None: "any"}


def reference() -> str:
    described: dict[str, str] = {}
    spec = _sections("spec", spec_schema(), described)
    status = _sections("status", flat_schema(JobStatus), described)
    return "\n".join([_INTRODUCTION, *spec, *status])


def _sections(path: str, section: Schema, described: dict[str, str]) -> Iterator[str]:
    """`described` holds where each model's table is, so that a model used twice is described once."""
    rows, children = [], []
    for name, field in section["properties"].items():
        inner = field.get("items", field)
        kind = _kind(inner)
        if "properties" in inner:
            if inner["model"] not in described:
                described[inner["model"]] = f"{path}.{name}"
                children.append((f"{path}.{name}", inner))
            target = described[inner["model"]]
            kind = f"[{target.rpartition('.')[2]}](#{target.replace('.', '').lower()})"
        if inner is not field:
            kind = f"list of {kind}" + (f", at most {field['maxItems']}" if "maxItems" in field else "")
        default = default_of(field) if path.startswith("spec") else None
        required = name in section.get("required", ()) and path.startswith("spec")
        description = field.get("description", "") + (" *Changeable.*" if field.get("mutable") else "")
        cells = (f"`{name}`", kind, "required" if required else f"`{default}`" if default else "", description)
        rows.append("| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |")
    yield "\n".join([f"## {path}\n", "| field | type | default | meaning |", "| --- | --- | --- | --- |", *rows, ""])
    for child_path, child in children:
        yield from _sections(child_path, child, described)


def _kind(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    kind = field.get("type")
    bounds = [f"{sign} {field[key]}" for key, sign in _BOUNDS.items() if key in field]
    return ", ".join(["time" if field.get("format") == "date-time" else _TYPES.get(kind, str(kind)), *bounds])
