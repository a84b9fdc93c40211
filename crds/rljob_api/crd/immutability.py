"""The rule, in CEL, by which the API server refuses a change to any field that is not marked mutable."""

from collections.abc import Iterator

from rljob_api.crd.schema import Schema, has_mutable
from rljob_api.steering import IN_WORDS

_MESSAGE = (
    "cannot be changed. To fork the run, create a job with another name, the new value and "
    f"resumeFrom: {{path: <this job's status.outputUri>}}. What can be changed: {IN_WORDS}."
)
# Adding one of these, if only for a learning rate, changes all that it would have taken from the actor.
_INHERITING = ("models.critic", "models.critic.optimizer")
_RESERVED_WORDS = ("function", "import", "namespace", "package")


def immutability_rule(spec: Schema) -> Schema:
    """One rule, which a status write leaves at its first test. A rule for each field tripled that write's cost."""
    tests = dict(_tests(spec, "", [], ""))
    first_changed = "".join(f"!({test}) ? 'spec.{field}' : " for field, test in tests.items())
    return {
        "rule": f"self == oldSelf || {_all(tests)}",
        "messageExpression": f"({first_changed}'spec') + \": {_MESSAGE}\"",
    }


def _tests(section: Schema, prefix: str, guards: list[str], access: str) -> Iterator[tuple[str, str]]:
    """Each field with a test that it is unchanged. `guards` are the sections on the way that may be absent."""
    for name, field in section["properties"].items():
        path, reach = prefix + name, f"{access}.{f'__{name}__' if name in _RESERVED_WORDS else name}"
        there = guards if name in section.get("required", ()) else [*guards, reach]
        if field.get("mutable"):
            continue
        if not has_mutable(field):
            yield path, _if_present(there, f"self{reach} == oldSelf{reach}")
        elif "items" in field:
            yield path, _if_present(there, _items_unchanged(field, reach))
        elif path in _INHERITING:
            yield path, _if_present(there, _all(dict(_tests(field, f"{path}.", [], reach))))
        else:
            yield from _tests(field, f"{path}.", there, reach)


def _items_unchanged(field: Schema, reach: str) -> str:
    """Kubernetes 1.30 has no loop over a list's indices."""
    same = _all(dict(_tests(field["items"], "", [], f"{reach}[i]")))
    indices, size = list(range(field["maxItems"])), f"self{reach}.size()"
    return f"{size} == oldSelf{reach}.size() && {indices}.all(i, i >= {size} || {same})"


def _if_present(guards: list[str], test: str) -> str:
    """A rule on the field itself would not run when the field is added or removed, so this one is on the spec."""
    new, old = (" && ".join(f"has({root}{guard})" for guard in guards) for root in ("self", "oldSelf"))
    return f"{new} ? {old} && {test} : !({old})" if guards else test


def _all(tests: dict[str, str]) -> str:
    return " && ".join(f"({test})" for test in tests.values())
