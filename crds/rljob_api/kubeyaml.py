"""Reads YAML as kubectl does, which differs from PyYAML in which plain scalars are numbers, booleans and dates."""

import math
import re
from typing import Any

import yaml
from yaml._yaml import CParser

from rljob_api.errors import ManifestError

MAX_VALUES = 200_000
MAX_DEPTH = 64

_CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(["y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"], True),
    **dict.fromkeys(["n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"], False),
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|[1-9][0-9]*|0)")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_PLAIN = "plain"


class _Composer(yaml.composer.Composer, CParser):
    """libyaml's parser, of which kubectl's is a port, under PyYAML's composer, which deep nesting cannot crash."""

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        yaml.composer.Composer.__init__(self)

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else ""

    def descend_resolver(self, *path: Any) -> None:
        """A scalar's type never depends on where it is."""

    ascend_resolver = descend_resolver


def load_documents(text: str) -> list[Any]:
    """Every non-empty document, as JSON values."""
    try:
        documents = [_Reader().read(node, 0) for node in yaml.compose_all(text, _Composer)]  # type: ignore[arg-type]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        has_tab = "\t" in "".join(text.split("\n")[line : line + 1])
        hint = " Indent with spaces, not tabs." if has_tab else ""
        raise ManifestError(f"line {line + 1}: not valid YAML: {error.problem or error.context}.{hint}") from None
    except yaml.YAMLError as error:
        raise ManifestError(f"not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ManifestError(f"is nested more than {MAX_DEPTH} levels deep.") from None
    return [document for document in documents if document is not None]


class _Reader:
    """Counts what it reads, since aliases let a short text stand for a huge or endless value."""

    def __init__(self) -> None:
        self._values = 0

    def read(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise ManifestError(f"expands to more than {MAX_VALUES} values or {MAX_DEPTH} levels. Use fewer aliases.")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, depth + 1)
        typed = node.tag == _PLAIN or node.tag.endswith((":int", ":float", ":bool", ":null"))
        return _scalar(node.value) if typed else node.value

    def _read_mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        written: set[str] = set()
        for key_node, value_node in node.value:
            key, value = self.read(key_node, depth), self.read(value_node, depth)
            line = key_node.start_mark.line + 1
            if key == "<<" and key_node.tag == _PLAIN:
                for merged in reversed(value) if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise ManifestError(f"line {line}: `<<` can only merge a mapping.")
                    mapping.update(merged)
                continue
            key = str(key).lower() if isinstance(key, bool) else str(key)
            if key in written:
                raise ManifestError(f"line {line}: `{key}` is given twice. Keep one of them.")
            written.add(key)
            mapping[key] = value
        return mapping


def _scalar(text: str) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text[0] not in "+-.0123456789" or len(text) > 64:
        return text
    digits = text.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        # On its way through JSON, 1e3 becomes the integer 1000.
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text
