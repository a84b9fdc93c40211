"""Plain text for a terminal."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

_HEADLINE_METRICS = ("reward", "loss", "kl", "teacher_kl", "accuracy", "eval/reward", "eval/loss", "eval/teacher_kl")


def printable(text: str) -> str:
    """Completions and error messages are not to steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def headline_names(logged: Collection[str]) -> list[str]:
    """The few metrics that say how a run is doing. Of pass@k, those are the smallest k and the largest."""
    passes = sorted(
        (name for name in logged if re.fullmatch(r"eval/pass@[0-9]+", name)), key=lambda name: (len(name), name)
    )
    return [*(name for name in _HEADLINE_METRICS if name in logged), *passes[:1], *passes[1:][-1:]]


def headline(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {metrics[name]:.3g}" for name in headline_names(metrics) if metrics[name] is not None)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
