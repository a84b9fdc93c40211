"""Checks a manifest and says what is wrong in words that name the field and the fix."""

import functools
import json
import re
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from rljob_api.errors import ManifestError, suggest
from rljob_api.foreign_keys import our_field
from rljob_api.plan import make_plan
from rljob_api.spec import RLJob, RLJobSpec
from rljob_api.spec.base import IMPORT_PATH_PATTERN, FieldError
from rljob_api.spec.job import NAME_PATTERN

_Model = TypeVar("_Model", bound=BaseModel)

_MAX_PROBLEMS = 20
_QUOTED_SCALAR = re.compile(r'"([-+.0-9][-+.0-9e]*|true|false)"', re.IGNORECASE)
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text (put it in quotes)",
    "list_type": "a list (start each item with `- `)",
    "dict_type": "a mapping of names to values",
    "model_type": "a mapping of fields",
}
_PATTERNS = {
    NAME_PATTERN: "lower-case letters, digits and hyphens, starting with a letter and not ending with a hyphen",
    IMPORT_PATH_PATTERN: "`module:attribute`, such as my_rewards:brevity",
}
# Removing these, as for any other setting that an algorithm lacks, would drop the KL term or change its weight.
_NAMED_OTHERWISE = {
    **{(name, "spec.algorithm.beta"): "spec.algorithm.klCoefficient" for name in ("grpo", "ppo", "distill")},
    **{(name, "spec.algorithm.klCoefficient"): "spec.algorithm.beta" for name in ("dpo", "onlineDpo")},
}


def parse_job(document: Any) -> RLJob:
    """The job of a manifest that `rljob plan` accepts."""
    job = _validate(RLJob, document, ())
    make_plan(job.spec)
    return job


def parse_spec(spec: Any) -> RLJobSpec:
    """The same check for a manifest's `spec` alone."""
    parsed = _validate(RLJobSpec, spec, ("spec",))
    make_plan(parsed)
    return parsed


def _validate(model: type[_Model], value: Any, prefix: tuple[str, ...]) -> _Model:
    try:
        return model.model_validate(_without_nulls(model, value), by_alias=True, by_name=False)
    except ValidationError as error:
        # A misspelt field is the cause of the "required" that goes with it, so it comes first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")[:_MAX_PROBLEMS]
        algorithm = _algorithm_name(value if prefix else _entry(value, "spec"))
        raise ManifestError("\n".join(_describe(model, problem, prefix, algorithm) for problem in problems)) from None


def _algorithm_name(spec: Any) -> str:
    return str(_entry(_entry(spec, "algorithm"), "name"))


def _entry(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, dict) else None


def _without_nulls(model: type[BaseModel] | None, value: Any) -> Any:
    """The API server drops a known field that is null, as if it had been left out."""
    if model is not None and isinstance(value, list):
        return [_without_nulls(model, item) for item in value]
    if model is None or not isinstance(value, dict):
        return value
    fields = _fields(model)
    return {
        key: _without_nulls(fields.get(key), item)
        for key, item in value.items()
        if item is not None or key not in fields
    }


@functools.cache
def _fields(model: type[BaseModel]) -> dict[str, type[BaseModel] | None]:
    """Each field's name in YAML, with its section if it has one."""
    return {field.alias or name: _section(field.annotation) for name, field in model.model_fields.items()}


def _section(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section, get_args(annotation))), None)


def _describe(model: type[BaseModel], problem: ErrorDetails, prefix: tuple[str, ...], algorithm: str) -> str:
    location: tuple[str | int, ...] = (*prefix, *problem["loc"])
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        location = (*location, cause.field)
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in location).lstrip(".")
    if isinstance(cause, FieldError) and (algorithm, path) in _NAMED_OTHERWISE:
        return f"{path}: {algorithm} has no such setting. Its KL term is set by {_NAMED_OTHERWISE[algorithm, path]}."
    if problem["type"] == "extra_forbidden":
        return f"{path}: unknown field. {_suggest_field(model, problem, location, algorithm)}"
    return f"{path or 'the manifest'}: {cause or _explain(problem)}"


def _explain(problem: ErrorDetails) -> str:
    kind, context = problem["type"], problem.get("ctx", {})
    given = _quote(problem["input"])
    if kind == "missing":
        return "is required. Add it."
    if kind == "literal_error":
        choices = [choice.strip("' ") for choice in context["expected"].replace(" or ", ",").split(",")]
        return f"cannot be {given}. {suggest(str(problem['input']), choices)}"
    if kind in _EXPECTED:
        quoted = kind in ("int_type", "float_type", "bool_type") and _QUOTED_SCALAR.fullmatch(given)
        return f"must be {_EXPECTED[kind]}{', without quotes' if quoted else ''}, but is {given}."
    if context.get("pattern") in _PATTERNS:
        return f"must be {_PATTERNS[context['pattern']]}, but is {given}."
    _, should, rule = problem["msg"].partition(" should ")
    return f"must {rule}, but is {given}." if should else f"{problem['msg']}."


def _suggest_field(
    model: type[BaseModel], problem: ErrorDetails, location: tuple[str | int, ...], algorithm: str
) -> str:
    *parents, wrong = problem["loc"]
    section: type[BaseModel] | None = model
    for part in parents:
        if section is not None and isinstance(part, str):
            section = _fields(section)[part]
    here, name = _fields(section) if section else {}, to_camel(str(wrong))
    if name not in here and parents[:1] != ["metadata"]:
        elsewhere = _find_field(RLJobSpec, name, "spec")
        # An agent's limits have the names of more common ones.
        elsewhere = [path for path in elsewhere if path.startswith("spec.agent.") == ("agent" in parents)] or elsewhere
        # Before our own fields, since TRL's `epsilon` and `beta` are not ours of those names.
        theirs = our_field(".".join(map(str, location[:-1])), str(wrong), problem["input"], algorithm)
        limits_completions = name == "maxTokens" and not {"sampling", "generation", "evaluation"}.isdisjoint(parents)
        if theirs and (len(elsewhere) != 1 or name in ("epsilon", "beta") or limits_completions):
            return theirs
        if len(elsewhere) == 1:
            return f"It belongs at {elsewhere[0]}."
    return suggest(str(wrong).replace("_", ""), here)


def _find_field(model: type[BaseModel], name: str, path: str) -> list[str]:
    found = [f"{path}.{name}"] if name in _fields(model) else []
    for field, section in _fields(model).items():
        if section is not None and field not in ("reference", "critic", "teacher"):
            found += _find_field(section, name, f"{path}.{field}")
    return found


def _quote(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
