"""From a pydantic model to a schema in the restricted form that Kubernetes takes."""

import json
from typing import Any

from pydantic import BaseModel

from rljob_api.spec import RLJobSpec
from rljob_api.steering import STEERABLE

Schema = dict[str, Any]

_SCHEMALESS = "x-kubernetes-preserve-unknown-fields"
_COPIED = (
    *("description", "type", "format", "enum", "pattern", "required"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)


def flat_schema(model: type[BaseModel]) -> Schema:
    """The model's JSON Schema without references, and without null: the API server drops a null field."""
    schema = model.model_json_schema(by_alias=True)
    return _flatten(schema, schema.get("$defs", {}))


def _flatten(node: Schema, definitions: dict[str, Schema]) -> Schema:
    node = dict(node)
    if reference := node.pop("$ref", None):
        name = reference.rpartition("/")[2]
        return _flatten({**definitions[name], **node, "model": name}, definitions)
    if options := [option for option in node.pop("anyOf", ()) if option.get("type") != "null"]:
        # A field of several types is left for the operator to check.
        return _flatten({**options[0], **node} if len(options) == 1 else node, definitions)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "properties" in node:
        node["properties"] = {name: _flatten(field, definitions) for name, field in node["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = _flatten(node[key], definitions)
    return node


def default_of(node: Schema) -> str | None:
    """A field's default as YAML, if it is worth stating."""
    default = node.get("default")
    if default in (None, "", []) or isinstance(default, dict):
        return None
    return default if isinstance(default, str) else json.dumps(default)


def structural(node: Schema, with_defaults: bool = False) -> Schema:
    """Defaults go into descriptions only: filled in, they would hide which fields a manifest has set."""
    result = {key: node[key] for key in _COPIED if key in node}
    if with_defaults and (default := default_of(node)):
        result["description"] = f"{node.get('description', '')} Default: {default}.".strip()
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            result |= {bound: node[exclusive], exclusive: True}
    values = node.get("additionalProperties")
    if "properties" in node:
        result["properties"] = {name: structural(field, with_defaults) for name, field in node["properties"].items()}
    elif isinstance(values, dict) and "type" in values:
        result["additionalProperties"] = structural(values, with_defaults)
    elif node.get("type") == "array":
        result["items"] = structural(node.get("items", {}), with_defaults)
    elif node.get("type") in ("object", None):
        result[_SCHEMALESS] = True
    return result


def spec_schema() -> Schema:
    """The spec's flat schema, in which the steerable fields are marked mutable too."""
    schema = flat_schema(RLJobSpec)
    for path in STEERABLE:
        node = schema
        for name in path.replace("[]", "").split("."):
            node = node.get("items", node)["properties"][name]
        node["mutable"] = True
    return schema


def has_mutable(node: Schema) -> bool:
    return bool(node.get("mutable")) or any(map(has_mutable, node.get("items", node).get("properties", {}).values()))
