"""Warns of episodes that break, and stops a job in which none gets through."""

from collections.abc import Callable, Sequence

from rljob_api.errors import UserError
from rljob_worker.core.records import Row
from rljob_worker.rewards.notices import ErrorNotices

# An agent that has never worked is more likely wrong than unlucky.
_MAX_BROKEN_GROUPS, _MAX_BROKEN_GROUPS_AT_START = 32, 4


class Breakage:
    """A streak is counted in the order that groups started in, since those that break tend to end first."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._notices = warn, ErrorNotices()
        self._streak, self._has_worked = 0, False
        self._counted = 0
        self._waiting: dict[int, str | None] = {}  # by number: why all of a group broke

    def account(self, number: int, row: Row, problems: Sequence[str | None]) -> None:
        """Takes each episode's problem, or None. Groups are numbered from 0 as they start."""
        broke = f"An episode of {row.where or f'row {row.id}'} broke"
        self._has_worked |= not all(problems)
        self._waiting[number] = f"{broke}: {problems[0]}" if all(problems) else None
        while self._counted in self._waiting:
            cause = self._waiting.pop(self._counted)
            self._counted, self._streak = self._counted + 1, self._streak + 1 if cause else 0
            if self._streak >= (_MAX_BROKEN_GROUPS if self._has_worked else _MAX_BROKEN_GROUPS_AT_START):
                message = f"{cause}. So did all of {self._streak} prompts in a row."
                # What worked before may be back by the time that the job has restarted from its checkpoint.
                raise ConnectionError(message) if self._has_worked else UserError(message, "AgentFailed")
        for problem in filter(self._notices.is_news, filter(None, problems)):
            self._warn(f"{broke}: {problem}. It is not trained on, and counts in agent/ended_by/broken.")
