"""All that differs by device. A leaf is a plain function without gradients, and faster twins of it.

A twin runs only once it has given the plain function's result at start-up. One that does not, or that fails later,
gives way to the plain function with a warning.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rljob_worker.runtime.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

Function = Callable[..., Any]
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # relative to a whole result's size
_leaves: list["Leaf"] = []
_warn: Callable[[str], None] = log.warning


class Examples:
    """Seeded tensors for a leaf's check, which leave the global generators alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)


class Leaf:
    """Its first argument's device and type choose the twin. `examples` gives the arguments of a few calls."""

    def __init__(
        self,
        name: str,
        plain: Function,
        examples: Callable[[Examples], list[tuple[Any, ...]]],
        cuda: Function | None = None,
        cpu: Function | None = None,  # for float32
    ) -> None:
        self.name, self.plain, self.cuda, self.cpu, self._examples = name, plain, cuda, cpu, examples
        self._checked: set[tuple[str, torch.dtype]] = set()
        self._in_use: dict[tuple[str, torch.dtype], Function] = {}
        _leaves.append(self)

    def __call__(self, first: Tensor, *others: Any) -> Any:
        if twin := self._in_use.get(kind := (first.device.type, first.dtype)):
            try:
                return twin(first, *others)
            except Exception as error:
                give_way(self.name, error)
                del self._in_use[kind]
        return self.plain(first, *others)

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        twin = self.cuda if device.type == "cuda" else self.cpu if dtype == torch.float32 else None
        if twin is None or (device.type, dtype) in self._checked:
            return
        self._checked.add((device.type, dtype))
        calls = self._examples(Examples(device, dtype))
        kind = (device.type, calls[0][0].dtype)
        try:
            for arguments in calls:
                require_same(twin(*arguments), self.plain(*arguments), dtype)
            self._in_use[kind] = twin
        except Exception as error:
            give_way(self.name, error)
            self._in_use.pop(kind, None)


@torch.no_grad()
def check_leaves(device: torch.device, dtype: torch.dtype) -> None:
    """Call it before a model of this type runs. Until then, everything is plain."""
    for leaf in _leaves:
        leaf.check(device, dtype)


def require_same(actual: Any, expected: Any, dtype: torch.dtype | None = None) -> None:
    """To the precision of `dtype`, or else of each result's own."""
    for own, plain in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if (own.shape, own.dtype) != (plain.shape, plain.dtype):
            raise ValueError(f"it gives {own.dtype} {list(own.shape)} for {plain.dtype} {list(plain.shape)}")
        error, size = float((own.float() - plain.float()).norm()), float(plain.float().norm())
        if not error <= _TOLERANCES[dtype or plain.dtype] * size:
            raise ValueError(f"its result is off by {error:.3g} in {size:.3g}")


def give_way(name: str, error: Exception) -> None:
    """Warns that the plain twin takes over. A lack of memory is raised again, since that twin needs no less."""
    if isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error):
        raise error
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
    _warn(f"The fast form of {name} does not work here, so a slower one computes the same: {cause}")


def send_warnings_to(warn: Callable[[str], None]) -> None:
    global _warn
    _warn = warn
