"""Chooses which of a reward's errors are worth a warning, since a job's status has room for few."""

import re
from collections import Counter, defaultdict

from rljob_worker.rewards.grade import Grade

_TEXTS_OF_A_KIND = 3
# An exception's type and place, without the message between them, which often quotes the completion.
_KIND = re.compile(r"(\w+): .*?( \([^()]*, line \d+\))?", re.DOTALL)
_MAX_COMPLETION_LENGTH = 4000


def in_full(grade: Grade, completion: str) -> str:
    """An error with all that it takes to make it happen again."""
    half = _MAX_COMPLETION_LENGTH // 2
    shown = f"{completion[:half]!r} ... {completion[-half:]!r}" if completion[2 * half :] else repr(completion)
    return f"{grade.traceback or grade.error}\nThe completion: {shown}"


class ErrorNotices:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._texts: defaultdict[str, set[str]] = defaultdict(set)

    def is_news(self, error: str) -> bool:
        """True for the first few texts of each kind of error, and for its 10th, 100th and so on."""
        found = _KIND.fullmatch(error)
        kind = f"{found[1]}{found[2] or ''}" if found else " ".join(error.split()[:3])
        self._counts[kind] += 1
        texts = self._texts[kind]
        if error not in texts and len(texts) < _TEXTS_OF_A_KIND:
            texts.add(error)
            return True
        return str(self._counts[kind]).rstrip("0") == "1"
