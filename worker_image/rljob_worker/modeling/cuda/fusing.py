"""Compiles a plain function into as few kernels as it can be, once for all lengths."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rljob_worker.modeling.leaves import Function, require_same

# A function is compiled for each width, type and layout that it meets, in each of a job's models.
_MOST_VARIANTS = 64
OPTIONS: dict[str, Any] = {"fullgraph": True, "dynamic": False}  # only what `fused` marks may vary


def fused(function: Function, varying: int = 1) -> Function:
    """The first `varying` dimensions of each tensor may change from call to call, but for a vector's only one.

    Other widths and numbers make other kernels, so each such variant's first result is compared with the plain one.
    """
    checked: set[tuple[Any, ...]] = set()

    def call(*arguments: Any) -> Any:
        if torch._dynamo.config.recompile_limit < _MOST_VARIANTS:  # each thread has its own, the backward pass's too
            torch._dynamo.config.recompile_limit = _MOST_VARIANTS
        results = _compiled(function)(*(_loosened(each, varying) for each in arguments))
        variant = tuple((each.dtype, each.shape[varying:]) if isinstance(each, Tensor) else each for each in arguments)
        if variant not in checked:
            expected = function(*arguments)
            if all(tensor.isfinite().all() for tensor in tree_leaves(expected)):
                require_same(results, expected)
            checked.add(variant)
        return results

    return call


@cache
def _compiled(function: Function) -> Function:
    return torch.compile(function, **OPTIONS)


def _loosened(argument: Any, varying: int) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    argument = argument.data  # neither a parameter nor a view, each of which would be a variant
    for dimension in range(varying if argument.dim() > 1 else 0):
        torch._dynamo.maybe_mark_dynamic(argument, dimension)
    return argument
