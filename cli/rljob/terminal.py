"""Plain text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

_HEADLINE_METRICS = ("reward", "loss", "kl", "accuracy", "eval/reward", "eval/loss")


def printable(text: str) -> str:
    """Completions and error messages are not to steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def headline(metrics: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {metrics[name]:.3g}" for name in _HEADLINE_METRICS if metrics.get(name) is not None)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
