"""The training settings that may change during a run. The CRD, the life cycle, the trainer and `rljob run` ask here."""

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.alias_generators import to_snake

from rljob_api.spec import RLJobSpec

Values = dict[str, int | float]  # by field, such as spec.rewards[0].weight; one that is unset is left out

STEERABLE = (
    "steps",
    "epochs",
    "models.actor.optimizer.learningRate",
    "models.critic.optimizer.learningRate",
    "algorithm.klCoefficient",
    "algorithm.beta",
    "rewards[].weight",
    "checkpoint.everySteps",
    "checkpoint.everySeconds",
    "checkpoint.keep",
    "checkpoint.exportEverySteps",
    "checkpoint.patience",
    "evaluation.everySteps",
)
IN_WORDS = "steps, epochs, learning rates, the KL coefficient, rewards' weights, and when to checkpoint and evaluate"
STEPS, EPOCHS, PATIENCE = "spec.steps", "spec.epochs", "spec.checkpoint.patience"
_attribute = functools.cache(to_snake)  # the operator asks at every look at a job


def is_steerable(field: str) -> bool:
    return re.sub(r"\[\d+\]", "[]", field).removeprefix("spec.") in STEERABLE


def steered_values(spec: RLJobSpec, with_defaults: bool = True) -> Values:
    values: Values = {}
    for field, section, key in _places(spec):
        value, default = getattr(section, _attribute(key)), type(section).model_fields[_attribute(key)].default
        if value is not None and (with_defaults or value != default):
            values[field] = value
    return values


def with_values(written: dict[str, Any], values: Mapping[str, int | float]) -> dict[str, Any]:
    """A spec as it is written, with these values and otherwise the defaults in all of its steerable fields."""
    spec = copy.deepcopy(written)
    for _, section, key in _places(spec):
        section.pop(key, None)
    for field, value in values.items():
        *parents, key = re.findall(r"\w+", field)[1:]
        section = spec
        for name in parents:
            section = section[int(name)] if isinstance(section, list) else section.setdefault(name, {})
        section[key] = value
    return spec


def changed_fields(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [field for field in {**old, **new} if old.get(field) != new.get(field)]


def extends(old: Mapping[str, Any], new: Mapping[str, Any], step: int) -> bool:
    """Whether a run that finished at this step may have more to do. Only its trainer knows how long an epoch is."""
    if new.get(STEPS, step + 1) <= step:
        return False
    longer = new[STEPS] != old.get(STEPS) if STEPS in new else STEPS in old or new.get(EPOCHS, 1) > old.get(EPOCHS, 1)
    more_patient = PATIENCE in old and (PATIENCE not in new or new[PATIENCE] > old[PATIENCE])
    return more_patient or (longer and not _ended_early(old, step))


def what_extends(values: Mapping[str, Any], step: int) -> str:
    """What to raise, for a run that finished at this step to train on."""
    if _ended_early(values, step):
        return f"{PATIENCE} above {values[PATIENCE]}"
    return f"{STEPS} above {step}" if STEPS in values else f"{EPOCHS} above {values.get(EPOCHS, 1)}"


def _ended_early(values: Mapping[str, Any], step: int) -> bool:
    return PATIENCE in values and step < values.get(STEPS, step)


def _places(spec: Any) -> Iterator[tuple[str, Any, str]]:
    """Each steerable field with the section that holds it and its key there. Sections are models or mappings."""
    for path in STEERABLE:
        *parents, key = path.split(".")
        found = {"spec": spec}
        for name in parents:
            found = dict(each for field, section in found.items() for each in _within(field, section, name))
        yield from ((f"{field}.{key}", section, key) for field, section in found.items())


def _within(field: str, section: Any, name: str) -> Iterator[tuple[str, Any]]:
    key = name.removesuffix("[]")
    inner = section.get(key) if isinstance(section, dict) else getattr(section, _attribute(key))
    if isinstance(inner, list):
        yield from ((f"{field}.{key}[{index}]", item) for index, item in enumerate(inner))
    elif inner is not None:
        yield f"{field}.{key}", inner
