"""Collects what is doubtful in many rows into a few warnings."""

from collections import Counter

_MAX_KINDS = 8
_MAX_NAMES = 10


class Notes:
    """Call `at` before each row. What is noted before the first is about the job."""

    def __init__(self) -> None:
        self._where, self._of_row = "", set[str]()
        self._first: dict[str, str] = {}
        self._rows: Counter[str] = Counter()
        self._names: dict[str, set[str]] = {}

    def at(self, where: str) -> None:
        self._where, self._of_row = where, set()

    def add(self, text: str, *names: str) -> None:
        """`{names}` in the text stands for the names of all the rows."""
        if text in self._first or len(self._first) < _MAX_KINDS:
            self._first.setdefault(text, self._where)
            self._rows[text] += text not in self._of_row
            self._of_row.add(text)
            if len(known := self._names.setdefault(text, set())) < _MAX_NAMES:
                known.update(names[:_MAX_NAMES])

    def warnings(self) -> list[str]:
        return list(map(self._warning, self._first))

    def _warning(self, text: str) -> str:
        where, others = self._first[text], self._rows[text] - 1
        text = text.replace("{names}", ", ".join(f"`{name[:40]}`" for name in sorted(self._names[text])))
        return f"{where}{f' and {others} more rows' if others else ''}: {text}" if where else text
