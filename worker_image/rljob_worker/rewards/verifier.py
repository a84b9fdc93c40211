"""The `math` reward. It runs in a reward process, because sympy cannot be interrupted."""

import functools
import logging
import re
from typing import Any

import math_verify

from rljob_worker.rewards.grade import Grade

# GSM8K's last line. A Markdown heading such as `#### Step 2` or `#### 2. Add them` is not one.
_MARKED = re.compile(r"####[ \t]*([-+$(\\]*[\d.][^\n]*|\\[^\n]*)")
_WORD = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}")
_DELIMITED = re.compile(r"\\boxed|\\fbox|\\\(|\\\[|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
_SCIENTIFIC = re.compile(r"([-+]?[\d.]+)[eE]\+?(-?)0*(\d+)")
_THOUSANDS = re.compile(r"(?<=\d)(?:,\\!|\\,|\{,\})(?=\d{3}(?!\d))")
_LEADING_ZEROS = re.compile(r"(?<![\w.,])(?<![\d\\] )0+(?=\d)")
# Formulas are kept and other dollar signs go, or the library would take `$4 + $2` for the formula `4 +`.
_FORMULA_OR_CURRENCY = re.compile(r"(\\\$|\$\$|\$(?:[^\d$<][^$]*|\d(?:[^$\n]*[^$\s])?)\$(?![\d<]))|\$")


class MathVerifier:
    per_completion = True
    is_async = False
    takes_ids = False

    def __init__(self) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that the timeouts are left to us
        _is_right(r"\frac{1}{2}", "It is $0.5$")  # the first call builds the parsers, and must not count as a hang

    async def __call__(self, row: dict[str, Any], samples: list[dict[str, Any]]) -> list[Grade]:
        if row["answer"] is None:
            return [Grade() for _ in samples]
        accepted = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
        return [Grade(float(any(_is_right(str(one), sample["text"]) for one in accepted))) for sample in samples]


def _is_right(answer: str, completion: str) -> bool:
    final, expected = _read_truth(answer)
    if "\\boxed" not in completion:
        marked = [line for line in _MARKED.findall(completion) if len(_WORD.findall(line)) < 2]
        completion = marked[-1] if marked else completion
    completion = completion.strip()
    if completion == final:
        return True
    is_formula = any(mark in completion for mark in "\\^") and not _WORD.search(completion)
    given = _parse(completion, bare=is_formula and _is_bare(completion))
    return bool(math_verify.verify(expected, given, timeout_seconds=None, raise_on_error=True))


@functools.lru_cache(maxsize=1024)
def _read_truth(answer: str) -> tuple[str, list[Any]]:
    final = (answer if "\\boxed" in answer else answer.rpartition("####")[2]).strip()
    if scientific := _SCIENTIFIC.fullmatch(final):
        final = scientific.expand(r"\1 \\times 10^{\2\3}")
    is_prose = len(_WORD.findall(final)) > 1 and any(character.isdigit() for character in final)
    expected = _parse(final, bare=_is_bare(final) and not is_prose)
    if not expected:
        raise ValueError(f"the ground truth {answer[-80:]!r} holds no answer that can be read")
    return final, expected


def _is_bare(text: str) -> bool:
    return "\n" not in text and not _DELIMITED.search(text)


def _parse(text: str, bare: bool) -> list[Any]:
    """Outside of delimiters the library finds only plain numbers, and would read 2\\sqrt{3} as 2."""
    text = _LEADING_ZEROS.sub("", _THOUSANDS.sub("", text))
    if bare:
        text = "$" + text.removesuffix(".").replace("\\$", "").replace("$", "") + "$"
    else:
        text = _FORMULA_OR_CURRENCY.sub(r"\1", text)
    return list(math_verify.parse(text, parsing_timeout=None, raise_on_error=True))
