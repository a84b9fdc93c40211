"""What one reward made of one completion."""

import math
from dataclasses import dataclass, field
from typing import Any


class Misuse(Exception):
    """A reward that is set up or written so that no retry can help. It ends the job at once."""


@dataclass(frozen=True)
class Grade:
    """With neither a score nor an error, the reward does not apply."""

    score: float | None = None
    error: str | None = None
    details: dict[str, float] = field(default_factory=dict)  # logged beside the score
    traceback: str = ""  # of the error, if it is an exception
    may_pass: bool = False  # the error is an outage


def grade_of(value: Any) -> Grade:
    """From what a user's function or service gave: a number, None, or a dict with `score` and further numbers."""
    if isinstance(value, dict):
        if "score" not in value:
            raise Misuse(f"gave a dict without `score`: {_short(value)}. Put the reward under that key.")
        own = grade_of(value["score"])
        return Grade(own.score, own.error, finite_numbers({k: v for k, v in value.items() if k != "score"}))
    if value is None:
        return Grade()
    number = _number(value)
    if number is None:
        raise Misuse(f"gave {_short(value)} as a reward. It must be a number.")
    return Grade(number) if math.isfinite(number) else Grade(error=f"it gave {number}, not a finite number")


def grades_of(values: Any, count: int) -> list[Grade]:
    if not isinstance(values, list):
        raise Misuse(f"gave {_short(values)}. It must give a list with one reward for each completion.")
    if len(values) != count:
        raise Misuse(f"gave {len(values)} rewards for {count} completions. It must give one for each.")
    return [grade_of(value) for value in values]


def finite_numbers(values: dict[Any, Any]) -> dict[str, float]:
    numbers = ((str(name), _number(value)) for name, value in values.items())
    return {name: number for name, number in numbers if number is not None and math.isfinite(number)}


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    except OverflowError:
        return math.inf


def _short(value: Any) -> str:
    return repr(value)[:80]
