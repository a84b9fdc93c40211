"""Which of a model's layers tensor parallelism splits, by the plan that its transformers config carries."""

from fnmatch import fnmatchcase
from typing import Any, Literal

# shared: whole on every rank but applied to that rank's heads only, so its gradients must be added up.
Split = Literal["columns", "rows", "shared"]

_SPLITS: dict[str, Split] = {"colwise": "columns", "rowwise": "rows", "replicated_with_grad_allreduce": "shared"}


def tensor_plan(model: Any) -> dict[str, Split]:
    """By module name. An attention or MLP block that needs another kind of split stays whole on every rank."""
    styles = getattr(model.config, "base_model_tp_plan", None) or {}
    patterns = {pattern: style for pattern, style in styles.items() if pattern.startswith("layers.")}
    whole = {_block(pattern) for pattern, style in patterns.items() if style not in _SPLITS}
    known = {
        f"{model.base_model_prefix}.{pattern}": _SPLITS[style]
        for pattern, style in patterns.items()
        if _block(pattern) not in whole
    }
    modules = dict(model.named_modules())
    plan = {name: split for name in modules for pattern, split in known.items() if fnmatchcase(name, pattern)}
    owners = {name.rpartition(".")[0] for name in plan}
    covered = {owner for owner in owners if _is_covered(owner, modules.get(owner), plan)}
    return {name: split for name, split in plan.items() if name.rpartition(".")[0] in covered}


def _is_covered(path: str, owner: Any, plan: dict[str, Split]) -> bool:
    """A weight that the plan leaves out, such as sinks or a norm of heads, might meet only one rank's heads."""
    weights = owner.named_parameters() if owner is not None else ()
    return all(f"{path}.{name.partition('.')[0]}" in plan and "." in name for name, _ in weights)


def _block(pattern: str) -> str:
    return pattern.split(".")[2]
