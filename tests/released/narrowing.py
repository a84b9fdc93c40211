"""Finds what an older CRD took that a newer one refuses, drops or reads differently."""

import math
import re

_UPPER = ("maximum", "maxLength", "maxItems", "maxProperties")
_LOWER = ("minimum", "minLength", "minItems", "minProperties")
# A change of these cannot be told from a narrowing.
_FIXED = ("type", "format", "pattern")
_FLAGS = ("exclusiveMinimum", "exclusiveMaximum")
_ANY_FIELD, _RULES = "x-kubernetes-preserve-unknown-fields", "x-kubernetes-validations"


def crd_narrowings(old, new):
    served = {version["name"]: version for version in new["spec"]["versions"] if version["served"]}
    found = [] if old["spec"]["names"] == new["spec"]["names"] else ["names: changed"]
    for before in old["spec"]["versions"]:
        if (after := served.get(before["name"])) is None:
            found.append(f"{before['name']}: not served")
            continue
        found += [
            f"{name}: changed" for name, how in before["subresources"].items() if after["subresources"].get(name) != how
        ]
        found += _narrowings(before["schema"]["openAPIV3Schema"], after["schema"]["openAPIV3Schema"], "")
    return found


def _narrowings(old, new, path):
    if new is None:
        return [f"{path}: dropped"]
    narrower = [
        *(key for key in _UPPER if new.get(key, math.inf) < old.get(key, math.inf)),
        *(key for key in _LOWER if new.get(key, -math.inf) > old.get(key, -math.inf)),
        *(key for key in _FIXED if key in new and new[key] != old.get(key)),
        *(key for key in _FLAGS if new.get(key) and not old.get(key)),
    ]
    checks = {
        "enum": "enum" in new and not ("enum" in old and set(old["enum"]) <= set(new["enum"])),
        "required": not set(new.get("required", ())) <= set(old.get("required", ())),
        "default": _default(old) != _default(new),
        "unknown fields": old.get(_ANY_FIELD) and not new.get(_ANY_FIELD),
        "rules": any(_binds_old_fields(rule, old) for rule in _rules(new) if _is_new(rule, _rules(old))),
    }
    found = [f"{path}: {key}" for key in (*narrower, *(key for key, broken in checks.items() if broken))]
    for name, field in old.get("properties", {}).items():
        found += _narrowings(field, new.get("properties", {}).get(name), f"{path}.{name}".lstrip("."))
    for key in ("items", "additionalProperties"):
        if key in old:
            found += _narrowings(old[key], new.get(key), path)
    return found


def _default(field):
    return field.get("default"), field.get("description", "").partition("Default: ")[2]


def _rules(field):
    """The one rule that keeps fields from changing counts as a rule on each field that its message can name."""
    rules = set()
    for rule in field.get(_RULES, ()):
        fixed = re.findall(r"'spec(\.[\w.]+)'", rule.get("messageExpression", ""))
        rules |= {(path, "immutable") for path in fixed} or {(rule.get("fieldPath", ""), rule["rule"])}
    return rules


def _is_new(rule, known):
    """What could not change as a whole may be told apart into fields."""
    wholes = [path for path, kind in known if kind == "immutable" == rule[1]]
    return rule not in known and not any(rule[0].startswith(f"{whole}.") for whole in wholes)


def _binds_old_fields(rule, field):
    """A new field may bring a rule of its own."""
    for name in rule[0].split(".")[1:]:
        field = field.get("properties", {}).get(name, {})
    return bool(field)
